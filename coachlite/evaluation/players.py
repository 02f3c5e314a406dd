"""Who plays in a single agent's evaluation, and how baselines are opened. `games.py` extends both."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium

from coachlite.config import imports
from coachlite.config.document import Document, Origin
from coachlite.config.presets import anchor_imports
from coachlite.config.sections import Command
from coachlite.config.teams import RANDOM
from coachlite.environments.rules import Rule
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import Observations
from coachlite.environments.strictness import refuse_if_strict
from coachlite.errors import PresetError, suggest
from coachlite.evaluation.lineup import Player
from coachlite.evaluation.loop import Observer, Scenario
from coachlite.evaluation.scores import Tally
from coachlite.policy.baselines import ConstantPolicy, RandomPolicy, RulePolicy, WithOwnFilters, plain_action
from coachlite.policy.policy import Policy
from coachlite.runs.checkpoints import ONLY_TEAM, POLICY
from coachlite.runs.results import Evaluation
from coachlite.system.seeds import derive_seed, stream

# A key is a team's name, or a tuple of the positions of some of a game's agents.
Policies = Mapping[Any, Policy]

BY_NAME: dict[str, type[RandomPolicy | ConstantPolicy]] = {RANDOM: RandomPolicy, "constant": ConstantPolicy}
# These change neither what a policy sees nor what its actions do.
_UNSEEN_WRAPPERS = (
    gymnasium.RewardWrapper,
    gymnasium.wrappers.TimeLimit,
    gymnasium.wrappers.RecordEpisodeStatistics,
)


class Baseline(NamedTuple):
    name: str
    policies: Policies
    seed: int  # for its exploration. With the policy's seed, both act at random at the same steps
    env_changes: dict[str, Any] = {}  # to the run's `env` section, while it plays
    in_turn: bool = False  # it must play one episode at a time

    @property
    def clipped_actions(self) -> int:
        return sum(
            each.rule.clipped_actions for each in self.policies.values() if isinstance(each, RulePolicy)
        )

    @property
    def constant_actions(self) -> dict[Any, Any]:
        """The decoded action of each constant among `policies`, by the same keys."""
        return {
            key: plain_action(each.spaces.actions, each.action)
            for key, each in self.policies.items()
            if isinstance(each, ConstantPolicy)
        }


class OtherPlayers:
    """Opens a single agent's baselines, and refuses any that does not fit its run."""

    def __init__(self, spaces: Any, env: Any, command: Command) -> None:
        self.spaces, self.env, self._command = spaces, env, command

    def baseline(self, source: Any, name: str, seed: int) -> Baseline:
        """`seed` is the evaluation's."""
        spaces, own_seed = self.spaces, derive_seed(seed, "baseline", name)
        if isinstance(source, str) and source in BY_NAME:
            return Baseline(
                name, {ONLY_TEAM: BY_NAME[source](spaces)}, own_seed if source == RANDOM else seed
            )
        if (rule := rule_in(source, "--baseline")) is not None:
            checked = Rule(f"The baseline {name}", rule, spaces)
            policies = {ONLY_TEAM: RulePolicy(checked, stream(own_seed, "actions"))}
            # Even a function may remember the previous step, so episodes must not be interleaved.
            return Baseline(name, policies, seed, in_turn=not self.env.batched)
        policy = source
        if not isinstance(source, Policy):
            run_dir, which, (policy,) = self._open_run(source, "baseline", None)
            own_dir = self._command.run_dir
            if own_dir and own_dir.resolve() == run_dir.resolve() and which == self._command.checkpoint:
                own_seed = seed  # the run against itself draws the same actions, and so differs by exactly 0
        changes = _own_frame_skip(name, policy.settings.frame_skip, self.env)
        theirs = policy.spaces
        Spaces(_unfiltered(spaces), spaces.actions).require_same(
            _unfiltered(theirs), theirs.actions, f"the baseline {name}"
        )
        if theirs.measurements_size not in (0, spaces.measurements_size):
            raise PresetError(f"The baseline {name} needs measurements that this environment does not give.")
        require_same_wrappers(f"The baseline {name}", policy.settings.wrappers, self.env)
        return Baseline(name, {ONLY_TEAM: WithOwnFilters(policy)}, own_seed, changes)

    def _open_run(self, source: Any, role: str, agents: list[str] | None) -> tuple[Path, str, list[Policy]]:
        """The run's folder, the checkpoint that is meant, and a policy for each of a game's `agents`."""
        path, is_baseline = Path(source).expanduser(), role == "baseline"
        which = "best" if is_baseline and self._command.checkpoint == "best" else "last"
        if (path / POLICY).is_file():  # a checkpoint's folder
            path, which = path.resolve().parent.parent, str(path)
        try:
            run_dir, policies = self._command.open_run(path, which, agents)
        except PresetError as error:
            if path.exists():
                raise PresetError(f"The {role} {source}: {error}") from None
            noun, known = ("baseline", list(BY_NAME)) if is_baseline else ("player", [RANDOM])
            raise PresetError(
                f"There is no {noun} {source}{suggest(path.name, known)} Give {', '.join(known)}, a run, "
                "or module:Name for a function or class of your own."
            ) from None
        return run_dir, which, policies


class Match(Observer):
    """A single agent plays alone, and its return is the episode's."""

    has_other_players = False

    def __init__(self, others: OtherPlayers) -> None:
        self._others, self.spaces = others, others.spaces

    def baseline(self, source: Any, name: str, seed: int) -> Baseline:
        """What `source` names, ready to take the place of the run's policy."""
        return self._others.baseline(source, name, seed)

    def scenario(self, given: Scenario, number: int, seed: int) -> Scenario:
        """Completes the evaluation's episode with this number. `seed` is the evaluation's."""
        return given._replace(
            number=number, seed=derive_seed(seed, number) if given.seed is None else given.seed
        )

    def players(self, policies: Policies, exploration: Any, scenarios: Sequence[Scenario]) -> list[Player]:
        """Everyone who plays in a round of these episodes."""
        return [Player(policy, exploration) for policy in policies.values()]

    def reviewed(self, evaluation: Evaluation, tally: Tally, play_more: Callable[..., Tally]) -> Evaluation:
        """Completes and checks the evaluation of the run's own policy."""
        return evaluation

    def signals(self, evaluation: Evaluation, evaluate_again: Callable[[], Evaluation]) -> dict[str, float]:
        return {}


def rule_in(source: Any, flag: str) -> Any:
    """The user's function, class or object, if `source` is one or names one as `module:Name`."""
    if not isinstance(source, str | Path | Policy):
        return source
    if not isinstance(source, str) or ":" not in source or Path(source).exists():
        return None
    # The module is looked for as if a preset in the working folder had named it.
    document = Document({"rule": source}, {(): Origin(flag)})
    anchor_imports(document)
    for entry in document.data["imports"]:
        imports.import_entry(entry)
    return imports.resolve(document.data["rule"])


def _unfiltered(spaces: Spaces) -> Observations:
    return Observations(spaces.unfiltered) if spaces.unfiltered else spaces.observations


def _own_frame_skip(name: str, frame_skip: int | None, env: Any) -> dict[str, int]:
    """The changes to `env` that give a baseline its own `frame_skip`, in episodes of as many frames."""
    if frame_skip is None or frame_skip == env.frame_skip:
        return {}
    steps, rest = divmod((env.max_episode_steps or 0) * env.frame_skip, frame_skip)
    if not env.can_skip_frames:
        raise PresetError(f"The baseline {name} has env.frame_skip {frame_skip}, which this env cannot have.")
    if rest:
        raise PresetError(
            f"The baseline {name} has env.frame_skip {frame_skip}, so its episodes cannot be as long as the "
            f"policy's. Add --set env.max_episode_steps=N, with a multiple of {frame_skip}."
        )
    return {"frame_skip": frame_skip} | ({"max_episode_steps": steps} if steps else {})


def require_same_wrappers(title: str, wrappers: Sequence[str], env: Any) -> None:
    """Another run cannot bring its own wrappers: they may change rewards, and would run that run's code."""
    theirs, ours = ([*filter(_affects_policy, each)] for each in (wrappers, map(str, env.wrappers)))
    if theirs == ours:
        return
    refuse_if_strict(
        f"{title} was trained with other env.wrappers ({', '.join(theirs) or 'none'}) than the "
        f"policy has ({', '.join(ours) or 'none'}), so it would not see or act as it learned to. "
        "Train both with the same wrappers, or evaluate each by itself with the same --seed, which gives "
        "the same episodes.",
        strict=env.strict,
        may_be_right=True,
    )


def _affects_policy(wrapper: str) -> bool:
    """`wrapper` is `module:Class(arguments)`. Nothing is imported to find out."""
    module, _, name = wrapper.partition("(")[0].partition(":")
    if module.startswith(("pettingzoo", "supersuit")) and name.startswith(("ClipReward", "clip_reward")):
        return False
    found = getattr(sys.modules.get(module), name, None)
    return not (isinstance(found, type) and issubclass(found, _UNSEEN_WRAPPERS))
