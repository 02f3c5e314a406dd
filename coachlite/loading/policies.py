"""Opens a run's trained policy, for use in another program or as a baseline or an opponent.

Most checkpoints describe their own layers and load without an agent. The modules that build agents and load
presets are therefore imported only when needed.
"""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium

from coachlite.policy.network import NetworkPolicy
from coachlite.policy.policy import Policy
from coachlite.policy.raw_inputs import wrapper_advice
from coachlite.policy.teams import acting_for, chosen_team
from coachlite.runs.checkpoints import ONLY_TEAM, Checkpoints, policies_by_team

log = logging.getLogger(__name__)


def load_policy(run: str | Path, checkpoint: str | Path = "last", *, team: str | None = None) -> Policy:
    """Returns the policy of a run folder, or of a preset's newest run, without making an environment.

    With several agents, `team` is the name of a team or of an agent. A bundled agent's run loads without
    running any code in its folder.
    """
    run_dir = _find_run_dir(run, which := str(checkpoint))
    (policy,) = _policies(
        run_dir, which, Checkpoints(run_dir).load_policy(which), [team], may_run_copies=True
    )
    # The caller may pass the run's Gymnasium id to `gymnasium.make`, so run the imports that register it.
    if policy.settings.gymnasium_id and policy.settings.gymnasium_id not in gymnasium.registry:
        from coachlite.loading.acting import try_own_imports

        try_own_imports(run_dir)
    if policy.settings.wrappers:
        log.warning(wrapper_advice(policy.settings.wrappers))
    return policy


def open_run(run: Path, which: str, agents: list[str] | None) -> tuple[Path, list[Policy]]:
    """Opens a run to play as a baseline or an opponent. Returns the run's folder and a list of policies.

    The list has a policy for each of `agents`, or a single policy if `agents` is None. The evaluation package
    may not import the agents package, so it receives this function as `Command.open_run`.
    """
    run_dir = _find_run_dir(run, which) if which in ("last", "best") else run.absolute()
    state = Checkpoints(run_dir).load_policy(which)
    teams = state.get("agents", {})
    known = {agent for members in teams.values() for agent in members}
    # If the run has only one policy, that policy also plays for agents that were not in its training.
    names = (
        [None] if agents is None else [each if each in known or len(teams) > 1 else None for each in agents]
    )
    return run_dir, _policies(run_dir, which, state, names)


def _find_run_dir(run: str | Path, which: str) -> Path:
    if Checkpoints(run_dir := Path(run).absolute()).newest_first():
        return run_dir
    from coachlite.loading.reading import run_to_evaluate

    return run_to_evaluate(str(run), which, wait=False)


def _policies(
    run_dir: Path,
    which: str,
    state: dict[str, Any],
    names: Sequence[str | None],
    *,
    may_run_copies: bool = False,
) -> list[Policy]:
    """Returns a policy for each team or agent in `names`.

    With `may_run_copies`, a user's agent may be imported from the copy in the run's `code/` folder.
    """

    @functools.cache
    def from_agent() -> dict[str, NetworkPolicy]:
        from coachlite.agents.registry import create_agent
        from coachlite.loading.acting import load_for_acting

        parameters = load_for_acting(run_dir, which, may_run_copies=may_run_copies)
        return create_agent(None, parameters).current_policies()

    def policy(name: str | None) -> Policy:
        team, seat = chosen_team(state, name, "`team`")
        own = policies_by_team(state)[team or ONLY_TEAM]
        if own["description"]:
            return acting_for(NetworkPolicy.from_state(own), seat)
        return acting_for(from_agent()[team or ONLY_TEAM], seat)

    return list(map(policy, names))
