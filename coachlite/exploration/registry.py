"""The values that `exploration.type` may have."""

from coachlite.config.registry import Registry

EXPLORATIONS = Registry(
    "exploration policy",
    {
        "Greedy": "coachlite.exploration.policies:Greedy",
        "EGreedy": "coachlite.exploration.policies:EGreedy",
        "Categorical": "coachlite.exploration.policies:Categorical",
        "Gaussian": "coachlite.exploration.policies:Gaussian",
    },
)
