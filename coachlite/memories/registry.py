"""The values that `memory.type` may have."""

from coachlite.config.registry import Registry

MEMORIES = Registry(
    "memory",
    {"Uniform": "coachlite.memories.replay:UniformReplay"},
    aliases={"ExperienceReplay": "Uniform"},
)
