"""From what a command or a preset names, to the policies of a baseline, an opponent or a fixed team."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium

from coachlite.config import imports
from coachlite.config.document import Document, Origin
from coachlite.config.presets import anchor_imports
from coachlite.config.sections import Command
from coachlite.config.teams import RANDOM, is_rule
from coachlite.environments.games.runner import name_of, rule_of
from coachlite.environments.rules import Rule
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import Observations
from coachlite.environments.strictness import refuse_if_strict
from coachlite.errors import PresetError, suggest
from coachlite.policy.baselines import ConstantPolicy, RandomPolicy, RulePolicy, WithOwnFilters
from coachlite.policy.policy import Policy
from coachlite.runs.archive import write_archive
from coachlite.runs.checkpoints import ONLY_TEAM, POLICY, Checkpoints
from coachlite.system.seeds import derive_seed, stream

# By the name of a team or, for other groups of a game's agents, by their positions.
Policies = Mapping[Any, Policy]

_BY_NAME: dict[str, type[RandomPolicy | ConstantPolicy]] = {RANDOM: RandomPolicy, "constant": ConstantPolicy}
_EXPECTED = "expect.opponent"  # names a folder beside those of teams, none of which can have this name
# These change neither what a policy sees nor what its actions do.
_UNSEEN_WRAPPERS = (
    gymnasium.RewardWrapper,
    gymnasium.wrappers.TimeLimit,
    gymnasium.wrappers.RecordEpisodeStatistics,
)


class Baseline(NamedTuple):
    name: str
    policies: Policies
    seed: int  # of its exploration. The run's own seed gives it random actions at the same steps
    env_changes: dict[str, Any] = {}  # to the run's `env` section, while it plays
    in_turn: bool = False  # it must play one episode at a time


class OtherPlayers:
    """For a run of a single agent. Whatever does not fit that run is refused here, before any episode."""

    def __init__(self, spaces: Any, env: Any, command: Command) -> None:
        self.spaces, self.env, self._command = spaces, env, command

    def baseline(self, source: Any, name: str, seed: int) -> Baseline:
        """`seed` is the evaluation's."""
        spaces, own_seed = self.spaces, derive_seed(seed, "baseline", name)
        if isinstance(source, str) and source in _BY_NAME:
            return Baseline(
                name, {ONLY_TEAM: _BY_NAME[source](spaces)}, own_seed if source == RANDOM else seed
            )
        if (rule := _rule_in(source, "--baseline")) is not None:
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
        _require_same_wrappers(f"The baseline {name}", policy.settings.wrappers, self.env)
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
            noun, known = ("baseline", list(_BY_NAME)) if is_baseline else ("player", [RANDOM])
            raise PresetError(
                f"There is no {noun} {source}{suggest(path.name, known)} Give {', '.join(known)}, a run, "
                "or module:Name for a function or class of your own."
            ) from None
        return run_dir, which, policies


class GamePlayers(OtherPlayers):
    """For a game. Runs that its preset names are copied into its folder, and then played from there."""

    def __init__(self, spaces: Any, env: Any, command: Command, expected: str | None) -> None:
        """`expected` is the preset's `expect.opponent`."""
        super().__init__(spaces, env, command)
        self.expected = expected
        named = {name: team.policy for name, team in spaces.teams.items()} | {_EXPECTED: expected}
        self._runs = {
            name: each for name, each in named.items() if each and each != RANDOM and not is_rule(each)
        }

    def baseline(self, source: Any, name: str, seed: int) -> Baseline:
        """It replaces the teams that learned, and shares their seed so that an opponent draws alike."""
        agents = sorted(agent for team in self.spaces.learners.values() for agent in team.agents)
        return Baseline(name, self._given(source, "baseline", agents), seed)

    def opponent(self, source: Any, agents: Sequence[int]) -> Policies:
        if isinstance(source, str) and source == self.expected:
            return self.named_in_preset(_EXPECTED, source, agents)
        return self._given(source, "opponent", agents)

    def fixed_teams(self) -> Policies:
        """The policies of the teams that an earlier run plays for."""
        teams = {name: team for name, team in self.spaces.teams.items() if name in self._runs}
        return {
            seat: policy
            for name, team in teams.items()
            for seat, policy in self.named_in_preset(name, team.policy, team.agents).items()
        }

    def named_in_preset(self, team: str, source: str, agents: Sequence[int]) -> Policies:
        """`source` is what the preset gives as this team's policy."""
        role = "opponent" if team == _EXPECTED else "fixed team's run"
        if is_rule(source):
            return self._rules(source, agents)
        if not (kept := self._kept(team, source)):
            return self._given(source, role, agents)
        run_dir = Path(source).resolve().parent.parent if (Path(source) / POLICY).is_file() else Path(source)
        _, policies = self._command.open_run(run_dir, str(kept), self._names(agents))
        return self._fitted(source, role, agents, policies)

    def keep_other_runs(self) -> None:
        """Copies their weights, since they may train on or be deleted while this run must resume exactly."""
        for team, source in self._runs.items():
            if not self._kept(team, source):
                run_dir, which, _ = self._open_run(source, "run", [])
                state = Checkpoints(run_dir).load_policy(which) | {"source": source}
                write_archive(self._folder_for(team) / POLICY, state)

    def _kept(self, team: str, source: str) -> Path | None:
        """The folder with this run's copy of `source`, if it has one."""
        if not (self._command.run_dir and ((folder := self._folder_for(team)) / POLICY).is_file()):
            return None
        return folder if Checkpoints(folder).load_policy(str(folder))["source"] == source else None

    def _folder_for(self, team: str) -> Path:
        assert self._command.run_dir
        return self._command.run_dir / "checkpoints" / "teams" / team

    def _given(self, source: Any, role: str, agents: Sequence[int]) -> Policies:
        if isinstance(source, str) and source in (_BY_NAME if role == "baseline" else [RANDOM]):
            return {seats: _BY_NAME[source](spaces) for seats, spaces in self._by_spaces(agents).items()}
        if (rule := _rule_in(source, f"--{role}")) is not None:
            return self._rules(rule, agents)
        if isinstance(source, Policy):
            return self._fitted(source, role, agents, [source] * len(agents))
        return self._fitted(source, role, agents, self._open_run(source, role, self._names(agents))[2])

    def _rules(self, source: Any, agents: Sequence[int]) -> Policies:
        return {
            seats: RulePolicy(rule_of(source, spaces), source=source)
            for seats, spaces in self._by_spaces(agents).items()
        }

    def _by_spaces(self, agents: Sequence[int]) -> dict[tuple[int, ...], Spaces]:
        """The agents in groups with equal spaces."""
        game = self.spaces
        return {
            tuple(other for other in agents if game.alike[other] == game.alike[agent]): game.spaces[agent]
            for agent in agents
        }

    def _names(self, agents: Sequence[int]) -> list[str]:
        return [self.spaces.agents[agent] for agent in agents]

    def _fitted(self, source: Any, role: str, agents: Sequence[int], policies: list[Policy]) -> Policies:
        """Each agent has a policy of its own, since the other run's teams need not be this run's."""
        title = f"{role} {name_of(source)}"
        for agent, policy in zip(agents, policies, strict=True):
            spaces = policy.spaces
            if spaces.unfiltered or spaces.measurements_size:
                raise PresetError(f"The {title} needs filters or measurements, which a game does not have.")
            self.spaces.spaces[agent].require_same(spaces.observations, spaces.actions, f"the {title}")
        _require_same_wrappers(f"The {title}", policies[0].settings.wrappers, self.env)
        return {(agent,): policy for agent, policy in zip(agents, policies, strict=True)}


def _rule_in(source: Any, flag: str) -> Any:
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
    if env.batched or env.action_selects is not None:
        raise PresetError(f"The baseline {name} has env.frame_skip {frame_skip}, which this env cannot have.")
    if rest:
        raise PresetError(
            f"The baseline {name} has env.frame_skip {frame_skip}, so its episodes cannot be as long as the "
            f"policy's. Add --set env.max_episode_steps=N, with a multiple of {frame_skip}."
        )
    return {"frame_skip": frame_skip} | ({"max_episode_steps": steps} if steps else {})


def _require_same_wrappers(title: str, wrappers: Sequence[str], env: Any) -> None:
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
