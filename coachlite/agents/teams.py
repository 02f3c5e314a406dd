"""Groups the agents of a multi-agent game, so that they train, evaluate and save together."""

from pathlib import Path
from typing import Any

from coachlite.config.sections import TuningParameters
from coachlite.environments.wrapper import EnvironmentWrapper
from coachlite.evaluation.evaluable import Evaluable
from coachlite.evaluation.games import team_policies
from coachlite.runs.results import Summary
from coachlite.training.lifecycle import run_trainer

State = dict[str, Any]


class Teams(Evaluable):
    """Takes the place of a single `Agent` in a multi-agent game.

    `members` maps the name of each team that learns to that team's `Agent`.
    """

    learns_offline = False

    def __init__(
        self, env: EnvironmentWrapper | None, tuning_parameters: TuningParameters, members: dict[str, Any]
    ) -> None:
        self.members = members
        super().__init__(env, tuning_parameters)
        self.threads = next(iter(members.values())).threads

    @property
    def step(self) -> int:
        """The game's step count, which all the teams share."""
        return next(iter(self.members.values())).step

    @step.setter
    def step(self, step: int) -> None:
        for member in self.members.values():
            member.step = step

    def current_policies(self) -> dict[str, Any]:
        return {name: member.current_policy() for name, member in self.members.items()}

    def improve(self) -> Summary:
        return run_trainer(self, self.members)  # type: ignore[arg-type]

    def _load_policy(self, policy: State) -> None:
        for name, state in team_policies(policy, self.tuning_parameters.spaces).items():
            self.members[name].weights.load_policy(state)
        self.step = policy["step"]

    def _policy_state(self) -> State:
        game = self.tuning_parameters.spaces
        states = {name: member.weights.policy_state() for name, member in self.members.items()}
        return {
            "step": self.step,
            "spaces": game.get_state(),
            "description": all(state["description"] for state in states.values()),
            "agents": {name: [game.agents[agent] for agent in game.teams[name].agents] for name in states},
            "teams": states,
        }

    def start_from(self, run_dir: Path) -> None:
        """Loads each team's weights from the team of the same name in the run at `run_dir`.

        If that run has only one team, every team loads that team's weights.
        """
        for member in self.members.values():
            member.start_from(run_dir)
