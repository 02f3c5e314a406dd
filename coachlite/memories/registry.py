"""The values that `memory.type` may have."""

from coachlite.config.registry import Registry

MEMORIES = Registry(
    "memory",
    {
        "Uniform": "coachlite.memories.replay:UniformReplay",
        "Prioritized": "coachlite.memories.prioritized:PrioritizedReplay",
        "Hindsight": "coachlite.memories.hindsight:HindsightReplay",
    },
    aliases={
        "ExperienceReplay": "Uniform",
        "PrioritizedExperienceReplay": "Prioritized",
        "HindsightExperienceReplay": "Hindsight",
    },
)
