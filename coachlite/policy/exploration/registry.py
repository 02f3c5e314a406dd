"""The values that `exploration.type` may have."""

from coachlite.config.registry import Registry

EXPLORATIONS = Registry(
    "exploration policy",
    {
        "Greedy": "coachlite.policy.exploration.policies:Greedy",
        "EGreedy": "coachlite.policy.exploration.policies:EGreedy",
        "Boltzmann": "coachlite.policy.exploration.policies:Boltzmann",
        "Categorical": "coachlite.policy.exploration.policies:Categorical",
        "Gaussian": "coachlite.policy.exploration.policies:Gaussian",
        "Hybrid": "coachlite.policy.exploration.policies:Hybrid",
        "AdditiveNoise": "coachlite.policy.exploration.noise:AdditiveNoise",
        "OUProcess": "coachlite.policy.exploration.noise:OUProcess",
        "Bootstrapped": "coachlite.policy.exploration.ensembles:Bootstrapped",
        "UCB": "coachlite.policy.exploration.ensembles:UCB",
    },
)
