"""The parameters of tests that run over every registered agent."""

import pytest

from coachlite.agents.registry import AGENTS


def cases(offline=True):
    """Each agent, with each kind of action that it takes."""
    for name in AGENTS.names():
        for kind in ("discrete", "continuous"):
            agent_class = AGENTS.find(name)[1]
            if kind in agent_class.action_kinds and (offline or not agent_class.learns_offline):
                yield pytest.param(name, kind == "continuous", id=f"{name}-{kind}")
