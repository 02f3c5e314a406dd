"""Evaluation in games: loads opponents and fixed teams, assigns policies to agents, and scores each side."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from coachlite.config.sections import Command, TuningParameters
from coachlite.config.teams import RANDOM, is_rule
from coachlite.environments.games.runner import name_of, rule_of
from coachlite.environments.kpis import mean_over_seats
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.game import CHANCE, Game, cancel_out, stored_spaces
from coachlite.environments.vector.time_step import TimeStep
from coachlite.errors import PresetError
from coachlite.evaluation.lineup import GameLineup, Player, Seats
from coachlite.evaluation.loop import Round, Scenario
from coachlite.evaluation.players import (
    BY_NAME,
    Baseline,
    Match,
    Moves,
    OtherPlayers,
    Outcomes,
    Policies,
    require_same_wrappers,
    rule_in,
)
from coachlite.evaluation.scores import Tally
from coachlite.evaluation.sides import MOST_GAMES, Partners, refuse_unnamed_sides, sides_against_opponent
from coachlite.policy.baselines import RulePolicy
from coachlite.policy.exploration.policies import Evaluating
from coachlite.policy.policy import Policy
from coachlite.runs.archive import write_archive
from coachlite.runs.checkpoints import ONLY_TEAM, POLICY, Checkpoints
from coachlite.runs.results import Evaluation
from coachlite.system.seeds import derive_seed

log = logging.getLogger(__name__)

# The key under which the preset's opponent is stored, in places that are otherwise keyed by team name.
_EXPECTED = "expect.opponent"
_ENOUGH_GAMES = 10  # warn of repeated games only if the evaluation played at least this many
_REPEATS = (
    "On each side, one game was repeated. Greedy policies do that in a deterministic game; "
    "`evaluate --stochastic` varies them."
)
_ZERO_SUM = (
    "The game is zero-sum, so the mean return says nothing about the policy. "
    "Train with `self_play: {}` in the preset, and evaluate with --opponent."
)


def match_for(parameters: TuningParameters, opponent: Any = None) -> Match:
    """Returns the `Match` for a single agent or a game. `opponent` overrides `expect.opponent`."""
    arguments = parameters.spaces, parameters.env, parameters.command
    if isinstance(parameters.spaces, Game):
        others = GamePlayers(*arguments, parameters.expect.opponent)
        return GameMatch(others, parameters.self_play, parameters.seed, opponent)
    if opponent is not None:
        raise PresetError("An opponent needs a run with several agents. For this one, give a baseline.")
    return Match(OtherPlayers(*arguments))


def team_policies(checkpoint: dict[str, Any], game: Game | Spaces) -> dict[str, dict[str, Any]]:
    """Returns each learning team's part of a checkpoint. Raises if the checkpoint's spaces differ."""
    game.require_same(stored_spaces(checkpoint["spaces"]), "the checkpoint")
    if not isinstance(game, Game):
        return {ONLY_TEAM: checkpoint}
    for name, team in game.learners.items():
        if not {game.agents[agent] for agent in team.agents} <= set(checkpoint["agents"].get(name, ())):
            held = "; ".join(f"{each} ({', '.join(agents)})" for each, agents in checkpoint["agents"].items())
            raise PresetError(f"The checkpoint has no policy for all of the team {name}. It has {held}.")
    return {name: checkpoint["teams"][name] for name in game.learners}


class GamePlayers(OtherPlayers):
    """Loads a game's baselines, its opponents, and the policies of teams that do not learn."""

    def __init__(self, spaces: Any, env: Any, command: Command, expected: str | None) -> None:
        """`expected` is the preset's `expect.opponent`."""
        super().__init__(spaces, env, command)
        self.expected = expected
        named = {name: team.policy for name, team in spaces.teams.items()} | {_EXPECTED: expected}
        self._runs = {
            name: each for name, each in named.items() if each and each != RANDOM and not is_rule(each)
        }

    def baseline(self, source: Any, name: str, seed: int) -> Baseline:
        """Loads a baseline that plays in place of all the teams that learn.

        The baseline uses the evaluation's seed, so that the opponent draws the same random numbers against
        the baseline as against the policy.
        """
        agents = sorted(agent for team in self.spaces.learners.values() for agent in team.agents)
        return Baseline(name, self._open(source, "baseline", agents), seed)

    def opponent(self, source: Any, agents: Sequence[int]) -> Policies:
        if isinstance(source, str) and source == self.expected:
            return self.named_in_preset(_EXPECTED, source, agents)
        return self._open(source, "opponent", agents)

    def fixed_teams(self) -> Policies:
        """Loads the policy of each non-learning team whose `policy` setting names an earlier run."""
        teams = {name: team for name, team in self.spaces.teams.items() if name in self._runs}
        return {
            seat: policy
            for name, team in teams.items()
            for seat, policy in self.named_in_preset(name, team.policy, team.agents).items()
        }

    def named_in_preset(self, team: str, source: str, agents: Sequence[int]) -> Policies:
        """Loads `source`, the policy that the preset names for `team`.

        If `source` is another run, the weights that `keep_other_runs` saved are used, if there are any.
        """
        role = "opponent" if team == _EXPECTED else "fixed team's run"
        if is_rule(source):
            return self._rules(source, agents)
        if not (kept := self._saved_copy(team, source)):
            return self._open(source, role, agents)
        run_dir = Path(source).resolve().parent.parent if (Path(source) / POLICY).is_file() else Path(source)
        _, policies = self._command.open_run(run_dir, str(kept), self._names(agents))
        return self._checked_policies(source, role, agents, policies)

    def keep_other_runs(self) -> None:
        """Saves the weights of any other runs that the preset names, in this run's folder.

        This run can then resume exactly, even if those runs train further or are deleted.
        """
        for team, source in self._runs.items():
            if not self._saved_copy(team, source):
                run_dir, which, _ = self._open_run(source, "run", [])
                state = Checkpoints(run_dir).load_policy(which) | {"source": source}
                write_archive(self._folder_for(team) / POLICY, state)

    def _saved_copy(self, team: str, source: str) -> Path | None:
        """Returns the folder in which `keep_other_runs` saved the run `source`, or None if it has not."""
        if not (self._command.run_dir and ((folder := self._folder_for(team)) / POLICY).is_file()):
            return None
        return folder if Checkpoints(folder).load_policy(str(folder))["source"] == source else None

    def _folder_for(self, team: str) -> Path:
        assert self._command.run_dir
        return self._command.run_dir / "checkpoints" / "teams" / team

    def _open(self, source: Any, role: str, agents: Sequence[int]) -> Policies:
        if isinstance(source, str) and source in (BY_NAME if role == "baseline" else [RANDOM]):
            return {seats: BY_NAME[source](spaces) for seats, spaces in self._by_spaces(agents).items()}
        if (rule := rule_in(source, f"--{role}")) is not None:
            return self._rules(rule, agents)
        if isinstance(source, Policy):
            return self._checked_policies(source, role, agents, [source] * len(agents))
        return self._checked_policies(
            source, role, agents, self._open_run(source, role, self._names(agents))[2]
        )

    def _rules(self, source: Any, agents: Sequence[int]) -> Policies:
        return {
            seats: RulePolicy(rule_of(source, spaces), source=source)
            for seats, spaces in self._by_spaces(agents).items()
        }

    def _by_spaces(self, agents: Sequence[int]) -> dict[tuple[int, ...], Spaces]:
        """Groups the agents that have equal spaces, and returns the spaces of each group."""
        game = self.spaces
        return {
            tuple(other for other in agents if game.alike[other] == game.alike[agent]): game.spaces[agent]
            for agent in agents
        }

    def _names(self, agents: Sequence[int]) -> list[str]:
        return [self.spaces.agents[agent] for agent in agents]

    def _checked_policies(
        self, source: Any, role: str, agents: Sequence[int], policies: list[Policy]
    ) -> Policies:
        """Checks that another run's policies fit these agents, and returns them by agent.

        They are keyed by agent and not by team, since the other run may have had different teams.
        """
        title = f"{role} {name_of(source)}"
        for agent, policy in zip(agents, policies, strict=True):
            spaces = policy.spaces
            if spaces.unfiltered or spaces.measurements_size:
                raise PresetError(f"The {title} needs filters or measurements, which a game does not have.")
            self.spaces.spaces[agent].require_same(spaces, f"the {title}")
        require_same_wrappers(f"The {title}", policies[0].settings.wrappers, self.env)
        return {(agent,): policy for agent, policy in zip(agents, policies, strict=True)}


class GameMatch(Match):
    """Decides which policy controls each agent of a game, and scores the episodes.

    Without an opponent, each team's policy controls that team's agents. With an opponent, the evaluated
    policy plays one side, which changes from episode to episode, and the opponent plays the other sides.
    """

    has_other_players = True
    _others: GamePlayers

    def __init__(self, others: GamePlayers, self_play: Any, seed: int, opponent: Any) -> None:
        super().__init__(others)
        game: Game = others.spaces
        self.spaces, self._self_play, self._seed = game.replace(reads_state=False), self_play, seed
        self._members = {name: game.among(team.agents) for name, team in game.teams.items()}
        self._learners = np.any([self._members[name] for name in game.learners], 0)
        # The evaluated policy rotates through the first `_own_sides` entries of `sides`, one for each
        # episode.
        self.sides, self._own_sides = self._learners[None], 1
        if opponent is None:
            opponent = others.expected or (RANDOM if self_play else None)
        self._opponent_name = None if opponent is None else name_of(opponent)
        self._opponent: Policies = {}
        self._partners = None
        if opponent is not None:
            self.sides, self._own_sides = sides_against_opponent(game, self_play)
            self._partners = Partners.if_in_doubt(game, self_play)
            theirs = self.sides[1:] if self._own_sides == 1 else self.sides
            self._opponent = self._register_rules(
                others.opponent(opponent, np.flatnonzero(theirs.any(0)).tolist())
            )
        self._is_contested = self.sides.any(0)  # False for an agent that belongs to none of the sides
        self._fixed = {} if self._is_contested.all() else others.fixed_teams()
        self._warnings: set[str] = set()

    def _register_rules(self, policies: Policies) -> Policies:
        """Registers the hand-written rules among `policies` with the game, whose environments run them."""
        rules = [policy.source for policy in policies.values() if isinstance(policy, RulePolicy)]
        self.spaces = self.spaces.replace(rules=[*self.spaces.rules, *rules])
        return policies

    def baseline(self, source: Any, name: str, seed: int) -> Baseline:
        baseline = super().baseline(source, name, seed)
        self._register_rules(baseline.policies)
        return baseline

    def scenario(self, given: Scenario, number: int, seed: int) -> Scenario:
        """Fills in an episode's number and seed. `seed % sides` selects the policy's side."""
        sides, own = self._own_sides, given.seed
        if own is None:
            own = derive_seed(seed, number) // sides * sides + number % sides
        return given._replace(number=number, seed=own, side=own % sides)

    def players(self, policies: Policies, exploration: Any, scenarios: Sequence[Scenario]) -> list[Player]:
        game, rng, self._exploration = self.spaces, exploration.rng, exploration
        own = self.sides[[scenario.side for scenario in scenarios]]
        places = (
            (policies, own),
            (self._fixed, ~self._is_contested),
            (self._opponent, self._is_contested & ~own),
        )
        return [
            Player(
                policy,
                Evaluating(policy.spaces.actions, rng, stochastic=exploration.stochastic, epsilon=0),
                Seats(game, game.teams[team].agents if isinstance(team, str) else team, policy.spaces),
                where,
            )
            for group, where in places
            for team, policy in group.items()
        ]

    def before_step(self, current: Round, actions: np.ndarray) -> np.ndarray:
        """Applies `schedule.evaluation_epsilon` to the policy, the opponent and baselines alike."""
        if epsilon := self._exploration.epsilon:
            choosers = actions[:, : len(self._is_contested)]
            choosers[(self._exploration.rng.random(choosers.shape) < epsilon) & self._is_contested] = CHANCE
        return actions

    def scored(self, current: Round, copy: int, fields: dict[str, Any]) -> None:
        assert isinstance(current.lineup, GameLineup)
        standings, side = current.lineup.standings, current.scenarios[copy].side
        counted = self.sides[side] & standings.took_part[copy]
        fields["episode_return"] = float(np.nan_to_num(standings.mean_returns(copy, counted)))
        fields["info"], fields["side"] = mean_over_seats(fields["info"], counted, self._others.env.kpis), side
        if not self._opponent:
            means = {name: float(standings.mean_returns(copy, each)) for name, each in self._members.items()}
            returns = standings.returns[copy][self._learners]
            fields["team_returns"] = {name: mean for name, mean in means.items() if not np.isnan(mean)}
            fields["is_zero_sum"] = cancel_out(returns) if returns.any() else None
        elif not fields["cut"]:
            fields["result"] = int(standings.results(np.array([copy]), self.sides, np.array([side]))[0])
            if self._partners:
                self._partners.add(standings.returns[copy])

    def reviewed(self, evaluation: Evaluation, tally: Tally, play_more: Callable[..., Tally]) -> Evaluation:
        if not self._opponent:
            if tally.zero_sums - {None} == {True}:
                self._warn_once(_ZERO_SUM)
            return evaluation
        if self._partners and self._partners.are_suspected:
            self._check_sides(play_more)
        games = {(each.side, each.checksum) for each in tally.first_few}
        is_repeated = max(len(games), tally.distinct_episodes) <= self._own_sides < tally.count
        if is_repeated and tally.count >= _ENOUGH_GAMES and self._opponent_name != RANDOM:
            self._warn_once(_REPEATS)
        wins, draws, losses = (tally.results[result] for result in (1, 0, -1))
        return dataclasses.replace(
            evaluation, opponent=self._opponent_name, wins=wins, draws=draws, losses=losses
        )

    def _check_sides(self, play_more: Callable[..., Tally]) -> None:
        """Plays extra games to check whether agents on different sides always win and lose together.

        If they do, this raises an error, or only warns if `env.strict` is false.
        """
        partners = self._partners = Partners(self.spaces, self.sides)
        with self._against_random():
            for first in range(0, MOST_GAMES, _ENOUGH_GAMES):
                tally = play_more(_ENOUGH_GAMES, derive_seed(self._seed, "sides", first), stochastic=True)
                if partners.are_settled or tally.cut_episodes:
                    break
        self._partners = None
        if sides := partners.sides():
            refuse_unnamed_sides(sides, strict=self._others.env.strict)

    @contextlib.contextmanager
    def _against_random(self) -> Iterator[None]:
        usual = self._opponent
        self._opponent = self._others.opponent(RANDOM, np.flatnonzero(self._is_contested).tolist())
        try:
            yield
        finally:
            self._opponent = usual

    def signals(self, evaluation: Evaluation, evaluate_again: Callable[[], Evaluation]) -> dict[str, float]:
        """Returns values to log: each team's return, or the fractions of games won, drawn and lost.

        A self-play run is also evaluated against a random opponent, since that result can be compared between
        runs.
        """
        signals = {f"test/{name}/episode_return": mean for name, mean in evaluation.teams.items()}
        if not self._opponent:
            return signals
        if evaluation.opponent != RANDOM:
            signals |= _shares("against_opponent", evaluation)
            if not self._self_play:
                return signals
            with self._against_random():
                evaluation = evaluate_again()
        return signals | _shares("against_random", evaluation)

    @functools.cached_property
    def agent_spaces(self) -> Sequence[Spaces]:
        return self.spaces.spaces

    @functools.cached_property
    def _agent_seats(self) -> list[Seats]:
        return [Seats(self.spaces, [agent], spaces) for agent, spaces in enumerate(self.agent_spaces)]

    def agents(self, side: int) -> dict[str, bool]:
        return dict(zip(self.spaces.agents, self.sides[side], strict=True))

    def moves(self, current: Round, actions: np.ndarray) -> Iterator[Moves]:
        """Yields each agent's moves at this step.

        The actions are read back from the environments, because that is where hand-written rules and random
        players choose theirs.
        """
        records = self.spaces.records(current.inputs.observation)
        taken = current.environments.ask("latest_actions", current.playing)  # type: ignore[union-attr]
        for agent, seats in enumerate(self._agent_seats):
            if len(rows := np.flatnonzero(records["acts"][:, agent])):
                own = np.array([seats.spaces.actions.conformed(taken[row][agent]) for row in rows])
                yield Moves(
                    agent, current.playing[rows], seats.inputs(records, records["acts"]).rows(rows), own
                )

    def outcomes(self, current: Round, step: TimeStep) -> Iterator[Outcomes]:
        """Yields the rewards and KPIs of earlier moves.

        They become known at the agent's next turn, or when the agent leaves the game.
        """
        records, kpis = (
            self.spaces.records(step.observation),
            current.environments.latest_kpis(current.playing),
        )
        has_arrived = records["acts"] | records["terminated"] | records["truncated"]
        columns = records["reward"], kpis, records["terminated"], records["truncated"]
        for agent in range(len(self.agent_spaces)):
            if len(rows := np.flatnonzero(has_arrived[:, agent])):
                yield Outcomes(agent, current.playing[rows], *(each[rows, agent] for each in columns))

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning(message)


def _shares(prefix: str, evaluation: Evaluation) -> dict[str, float]:
    """Returns the fractions of games won, drawn and lost, or an empty dict if any game was cut off."""
    if evaluation.cut_episodes:
        return {}
    counts: Any = {"wins": evaluation.wins, "draws": evaluation.draws, "losses": evaluation.losses}
    return {f"{prefix}/{name}": count / evaluation.episodes for name, count in counts.items()}
