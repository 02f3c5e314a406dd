"""Loads baselines, and decides who plays each episode, for a single agent. `games.py` does so for games."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from coachlite.config import imports
from coachlite.config.document import Document, Origin
from coachlite.config.presets import anchor_imports
from coachlite.config.sections import Command
from coachlite.config.teams import RANDOM
from coachlite.environments.rules import Rule
from coachlite.environments.spaces.actions import Decoded
from coachlite.environments.spaces.description import PolicyInput, Spaces
from coachlite.environments.spaces.observations import Observations
from coachlite.environments.strictness import refuse_if_strict
from coachlite.environments.vector.time_step import TimeStep
from coachlite.errors import PresetError, suggest
from coachlite.evaluation.lineup import Player
from coachlite.evaluation.loop import Observer, Round, Scenario
from coachlite.evaluation.scores import Tally
from coachlite.policy.baselines import ConstantPolicy, RandomPolicy, RulePolicy, WithOwnFilters, plain_action
from coachlite.policy.policy import Policy
from coachlite.runs.checkpoints import ONLY_TEAM, POLICY
from coachlite.runs.results import Evaluation
from coachlite.system.seeds import derive_seed, stream

# A key is a team's name, or a tuple of agent numbers in a game.
Policies = Mapping[Any, Policy]

BY_NAME: dict[str, type[RandomPolicy | ConstantPolicy]] = {RANDOM: RandomPolicy, "constant": ConstantPolicy}
# These wrappers change neither a policy's observations nor the effect of its actions.
_UNSEEN_WRAPPERS = (
    gymnasium.RewardWrapper,
    gymnasium.wrappers.TimeLimit,
    gymnasium.wrappers.RecordEpisodeStatistics,
)


class Baseline(NamedTuple):
    name: str
    policies: Policies
    # Seeds the baseline's exploration. If this equals the policy's seed, the baseline and the policy take
    # their random actions at the same steps.
    seed: int
    env_changes: dict[str, Any] = {}  # overrides of the run's `env` section while this baseline plays
    in_turn: bool = False  # whether the baseline must play one episode at a time

    @property
    def clipped_actions(self) -> int:
        return sum(
            each.rule.clipped_actions for each in self.policies.values() if isinstance(each, RulePolicy)
        )

    @property
    def constant_actions(self) -> dict[Any, Any]:
        """The decoded action of each constant policy, under its key in `policies`."""
        return {
            key: plain_action(each.spaces.actions, each.action)
            for key, each in self.policies.items()
            if isinstance(each, ConstantPolicy)
        }


class OtherPlayers:
    """Loads a single agent's baselines, and refuses any that is incompatible with the evaluated run."""

    def __init__(self, spaces: Any, env: Any, command: Command) -> None:
        self.spaces, self.env, self._command = spaces, env, command

    def baseline(self, source: Any, name: str, seed: int) -> Baseline:
        """Loads the baseline `source`: "random", "constant", a hand-written rule, a `Policy` or another run.

        `seed` is the evaluation's seed.
        """
        spaces, own_seed = self.spaces, derive_seed(seed, "baseline", name)
        if isinstance(source, str) and source in BY_NAME:
            policy: Any = BY_NAME[source](spaces)
            return Baseline(name, {ONLY_TEAM: policy}, own_seed if source == RANDOM else seed)
        if (rule := rule_in(source, "--baseline")) is not None:
            checked = Rule(f"The baseline {name}", rule, spaces)
            policies = {ONLY_TEAM: RulePolicy(checked, stream(own_seed, "actions"))}
            # Even a plain function may keep state between steps, so a rule plays one episode at a time.
            return Baseline(name, policies, seed, in_turn=not self.env.batched)
        policy = source
        if not isinstance(source, Policy):
            run_dir, which, (policy,) = self._open_run(source, "baseline", None)
            own_dir = self._command.run_dir
            if own_dir and own_dir.resolve() == run_dir.resolve() and which == self._command.checkpoint:
                # The run is being compared with itself. Using the same seed makes the difference exactly 0.
                own_seed = seed
        changes = _own_frame_skip(name, policy.settings.frame_skip, self.env)
        _unfiltered(spaces).require_same(_unfiltered(policy.spaces), f"the baseline {name}")
        if policy.spaces.measurements_size not in (0, spaces.measurements_size):
            raise PresetError(f"The baseline {name} needs measurements that this environment does not give.")
        require_same_wrappers(f"The baseline {name}", policy.settings.wrappers, self.env)
        return Baseline(name, {ONLY_TEAM: WithOwnFilters(policy)}, own_seed, changes)

    def _open_run(self, source: Any, role: str, agents: list[str] | None) -> tuple[Path, str, list[Policy]]:
        """Returns another run's folder, the checkpoint to use, and its policies.

        There is a policy for each of `agents` in a game, and one policy if `agents` is None.
        """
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


class Moves(NamedTuple):
    """What one agent saw and did at a step, with a row for each environment in which it acted."""

    agent: int
    copies: np.ndarray
    inputs: PolicyInput
    actions: np.ndarray  # decoded, as the environment received them


class Outcomes(NamedTuple):
    """The results of one agent's latest moves.

    There is a row for each environment in which the result became known at this step.
    """

    agent: int
    copies: np.ndarray
    rewards: np.ndarray
    kpis: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class Match(Observer):
    """Decides who plays an evaluation's episodes, and how they are scored.

    This base class handles single-agent environments, and `GameMatch` handles games.
    """

    has_other_players = False

    def __init__(self, others: OtherPlayers) -> None:
        self._others, self.spaces = others, others.spaces

    def baseline(self, source: Any, name: str, seed: int) -> Baseline:
        """Loads the baseline that `source` names, to play in place of the run's policy."""
        return self._others.baseline(source, name, seed)

    def scenario(self, given: Scenario, number: int, seed: int) -> Scenario:
        """Fills in an episode's number and, if it has none, a seed derived from the evaluation's `seed`."""
        return given._replace(
            number=number, seed=derive_seed(seed, number) if given.seed is None else given.seed
        )

    def players(self, policies: Policies, exploration: Any, scenarios: Sequence[Scenario]) -> list[Player]:
        """Returns the players for `scenarios`, which are played in parallel."""
        return [Player(policy, exploration) for policy in policies.values()]

    def reviewed(self, evaluation: Evaluation, tally: Tally, play_more: Callable[..., Tally]) -> Evaluation:
        """Lets a subclass add results to `evaluation`, such as wins, and warn if the score is misleading."""
        return evaluation

    def signals(self, evaluation: Evaluation, evaluate_again: Callable[[], Evaluation]) -> dict[str, float]:
        """Returns extra values to log for this evaluation."""
        return {}

    # `Trace` uses the remaining methods to write its CSV rows.

    @functools.cached_property
    def agent_spaces(self) -> Sequence[Spaces]:
        return [self.spaces.with_max_items(self._others.env.max_items)]

    def agents(self, side: int) -> dict[str, bool]:
        """Maps each agent's name to whether its return counts for `side`. Empty for a single-agent run."""
        return {}

    def moves(self, current: Round, actions: np.ndarray) -> Iterator[Moves]:
        taken = (
            actions if isinstance(actions, Decoded) else self.agent_spaces[0].actions.decode_batch(actions)
        )
        yield Moves(0, current.playing, current.inputs, taken)

    def outcomes(self, current: Round, step: TimeStep) -> Iterator[Outcomes]:
        kpis = current.environments.latest_kpis(current.playing)
        yield Outcomes(0, current.playing, step.reward, kpis, step.terminated, step.truncated)


def rule_in(source: Any, flag: str) -> Any:
    """Returns the user's hand-written rule, or None if `source` is another kind of player.

    `source` may be the rule itself, or its name as `module:Name`. `flag` is the command-line option to name
    in errors.
    """
    if not isinstance(source, str | Path | Policy):
        return source
    if not isinstance(source, str) or ":" not in source or Path(source).exists():
        return None
    # Import the rule's module as if a preset in the working folder had named it.
    document = Document({"rule": source}, {(): Origin(flag)})
    anchor_imports(document)
    for entry in document.data["imports"]:
        imports.import_entry(entry)
    return imports.resolve(document.data["rule"])


def _unfiltered(spaces: Spaces) -> Spaces:
    """Returns the spaces as they are before `env.filters`."""
    return Spaces(Observations(spaces.unfiltered), spaces.actions) if spaces.unfiltered else spaces


def _own_frame_skip(name: str, frame_skip: int | None, env: Any) -> dict[str, int]:
    """Returns the overrides of `env` that give a baseline its own `frame_skip`.

    The time limit is rescaled, so that the baseline's episodes have as many frames as the policy's.
    """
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
    """Refuses to play another run's policy if that run was trained with different wrappers.

    Applying the other run's wrappers is not an option: they may change the rewards, and loading them would
    execute that run's code.
    """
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
    """Returns whether a wrapper, written `module:Class(arguments)`, may change observations or actions.

    The wrapper's module is not imported.
    """
    module, _, name = wrapper.partition("(")[0].partition(":")
    if module.startswith(("pettingzoo", "supersuit")) and name.startswith(("ClipReward", "clip_reward")):
        return False
    found = getattr(sys.modules.get(module), name, None)
    return not (isinstance(found, type) and issubclass(found, _UNSEEN_WRAPPERS))
