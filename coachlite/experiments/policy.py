"""`load_policy`: a trained policy, for use in another program.

A described policy needs nothing but its checkpoint, so all else is imported only where it is needed.
"""

import logging
from pathlib import Path

import gymnasium

from coachlite.policy.policy import Policy, wrapper_advice
from coachlite.policy.stored import StoredPolicy
from coachlite.runs.checkpoints import Checkpoints

log = logging.getLogger(__name__)


def load_policy(run: str | Path, checkpoint: str | Path = "last") -> Policy:
    """The policy of a run folder, or of a preset's newest run. It makes no environment."""
    run_dir, policy = open_policy(run, str(checkpoint))
    # A program may count on this call to register the id that it goes on to make.
    if policy.settings.gymnasium_id and policy.settings.gymnasium_id not in gymnasium.registry:
        from coachlite.loading.playing import try_imports

        try_imports(run_dir)
    if policy.settings.wrappers:
        log.warning(wrapper_advice(policy.settings.wrappers))
    return policy


def open_policy(run: str | Path, which: str) -> tuple[Path, Policy]:
    """With its run's folder."""
    run_dir = Path(run).absolute()
    if not Checkpoints(run_dir).newest_first():
        from coachlite.experiments.run import run_to_evaluate

        run_dir = run_to_evaluate(str(run), which, wait=False)
    state = Checkpoints(run_dir).load_policy(which)
    if "description" not in state:
        from coachlite.loading.earlier_policies import with_description

        state = with_description(state, run_dir)
    if state["description"]:
        stored = StoredPolicy(state)
        return run_dir, Policy(stored, stored.settings)
    from coachlite.agents.registry import create_agent
    from coachlite.loading.playing import load_for_acting

    return run_dir, Policy(create_agent(None, load_for_acting(run_dir, which)))
