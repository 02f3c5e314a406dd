"""The values that `exploration.type` may have."""

from coachlite.config.registry import Registry

EXPLORATIONS = Registry(
    "exploration policy",
    {
        "Greedy": "coachlite.exploration.policies:Greedy",
        "EGreedy": "coachlite.exploration.policies:EGreedy",
        "Boltzmann": "coachlite.exploration.policies:Boltzmann",
        "Categorical": "coachlite.exploration.policies:Categorical",
        "Gaussian": "coachlite.exploration.policies:Gaussian",
        "AdditiveNoise": "coachlite.exploration.noise:AdditiveNoise",
        "OUProcess": "coachlite.exploration.noise:OUProcess",
        "Bootstrapped": "coachlite.exploration.ensembles:Bootstrapped",
        "UCB": "coachlite.exploration.ensembles:UCB",
    },
)
