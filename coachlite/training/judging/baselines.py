"""What a policy is held against: chance, a constant, another run's policy, or a rule of the user's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coachlite.config.sections import TuningParameters
from coachlite.config.yaml_files import read_document
from coachlite.environments.rules import Rule
from coachlite.environments.spaces.actions import Decoded
from coachlite.environments.spaces.description import PolicyInput, Spaces, stack
from coachlite.environments.spaces.observations import Observations
from coachlite.errors import PresetError, suggest
from coachlite.policy.constant import repeated
from coachlite.policy.exploration.policies import Exploration
from coachlite.policy.policy import Policy
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import POLICY
from coachlite.training import other_runs
from coachlite.training.algorithm import Player
from coachlite.training.judging.terms import own_frame_skip, require_same_wrappers


class Turn(NamedTuple):
    """All that a policy may act on. Each part has a row for each copy that is still playing."""

    copies: np.ndarray
    inputs: PolicyInput
    raw_observations: Callable[[], list[Any]]
    exploration: Exploration


class Baseline(ABC):
    plays_in_turn = False  # one episode after another, where the environment allows
    is_the_policy = False  # which then draws the same actions as the one that is judged
    needs_epsilon = False  # its `act` leaves `evaluation_epsilon` to the evaluator

    def __init__(self, name: str, spaces: Spaces) -> None:
        self.name, self.spaces = name, spaces
        self.env_changes: dict[str, Any] = {}  # to the policy's `env` section, while it plays

    @property
    def clipped_actions(self) -> int:
        return 0

    def begin(self, count: int) -> None:  # noqa: B027 (optional)
        """Before an episode in each of so many copies."""

    @abstractmethod
    def act(self, turn: Turn) -> np.ndarray: ...


class Judged(Baseline):
    """The policy itself, which plays its episodes as the baselines do."""

    is_the_policy = True

    def __init__(self, player: Player) -> None:
        super().__init__(POLICY, player.spaces)
        self._player = player

    def act(self, turn: Turn) -> np.ndarray:
        return self._player.act(turn.inputs, turn.exploration)[0]


class Random(Baseline):
    def act(self, turn: Turn) -> np.ndarray:
        return self.spaces.actions.random(turn.exploration.rng, len(turn.copies), turn.inputs.action_mask)


class Constant(Baseline):
    needs_epsilon = True
    action: np.ndarray  # once it is chosen

    def act(self, turn: Turn) -> np.ndarray:
        return repeated(self.spaces.actions, self.action, len(turn.copies), turn.inputs.action_mask)


class Trained(Baseline):
    """Another run's policy, with its own filters and `frame_skip`."""

    def __init__(
        self, name: str, parameters: TuningParameters, policy: Policy, frame_skip: int | None = None
    ) -> None:
        super().__init__(name, spaces := parameters.spaces)
        self.env_changes = own_frame_skip(name, policy.settings.frame_skip or frame_skip, parameters.env)
        self._policy, theirs = policy, policy.spaces
        Spaces(_unfiltered(spaces), spaces.actions).require_same(
            _unfiltered(theirs), theirs.actions, f"the baseline {name}"
        )
        if theirs.measurements_size not in (0, spaces.measurements_size):
            raise PresetError(f"The baseline {name} needs measurements that this environment does not give.")
        require_same_wrappers(name, policy.settings.wrappers, parameters.env)

    def begin(self, count: int) -> None:
        self._frames: list[tuple[Any, ...]] = [()] * count

    def act(self, turn: Turn) -> np.ndarray:
        encoded = []
        for index, observation in zip(turn.copies, turn.raw_observations(), strict=True):
            row, self._frames[index], _ = self._policy._encode(observation, self._frames[index], False)
            encoded.append(row)
        inputs = turn.inputs._replace(observation=stack(encoded))
        return self._policy.choose(inputs, turn.exploration)[0]


def _unfiltered(spaces: Spaces) -> Observations:
    return Observations(spaces.unfiltered) if spaces.unfiltered else spaces.observations


class ByRule(Baseline):
    plays_in_turn = True  # even a function may remember the step before
    needs_epsilon = True

    def __init__(self, name: str, spaces: Spaces, source: Any) -> None:
        super().__init__(name, spaces)
        self._rule = Rule(f"The baseline {name}", source, spaces)

    @property
    def clipped_actions(self) -> int:
        return self._rule.clipped_actions

    def begin(self, count: int) -> None:
        self._rule.begin(count)

    def act(self, turn: Turn) -> np.ndarray:
        chosen, (encoded, masks, *_) = [], turn.inputs
        for row, observation in enumerate(turn.raw_observations()):
            mask = None if masks is None else masks[row]
            chosen.append(
                self._rule.act(turn.copies[row], observation, encoded[row], mask, turn.exploration.rng)
            )
        return np.array(chosen).view(Decoded)


def make_baselines(sources: Iterable[Any], parameters: TuningParameters) -> list[Baseline]:
    """Each has a name of its own."""
    baselines: list[Baseline] = []
    for source in sources:
        is_text = isinstance(source, str | Path)
        name = stem = str(source) if is_text else getattr(source, "__name__", type(source).__name__)
        taken = {POLICY, *(baseline.name for baseline in baselines)}
        for number in range(2, len(taken) + 2):
            name = f"{stem} ({number})" if name in taken else name
        baselines.append(_baseline(name, source, parameters))
    return baselines


def _baseline(name: str, source: Any, parameters: TuningParameters) -> Baseline:
    spaces = parameters.spaces
    if isinstance(source, Policy):
        return Trained(name, parameters, source)
    if not isinstance(source, str | Path):
        return ByRule(name, spaces, source)
    if source in _BY_NAME:
        return _BY_NAME[str(source)](name, spaces)
    if other_runs.names_rule(source):
        return ByRule(name, spaces, other_runs.imported_rule(str(source), "--baseline"))
    return _of_run(name, Path(source), parameters)


_BY_NAME: dict[str, type[Random | Constant]] = {"random": Random, "constant": Constant}


def _of_run(name: str, path: Path, parameters: TuningParameters) -> Baseline:
    which = parameters.checkpoint if parameters.checkpoint in ("last", "best") else "last"
    path, which = other_runs.run_and_checkpoint(path, which)
    try:
        run_dir, policy = other_runs.policies().open_policy(path, which)
    except PresetError as error:
        if path.exists():
            raise PresetError(f"The baseline {name}: {error}") from None
        raise PresetError(
            f"There is no baseline {name}{suggest(name, _BY_NAME)} Give random, constant, a run, "
            "or module:Name for a function or class of your own."
        ) from None
    preset = RunFolder(run_dir).preset  # an older checkpoint does not hold `frame_skip`
    frame_skip = read_document(preset).value("env.frame_skip") if preset.is_file() else None
    baseline = Trained(name, parameters, policy, frame_skip)
    is_same_run = parameters.run_dir is not None and parameters.run_dir.resolve() == run_dir.resolve()
    baseline.is_the_policy = is_same_run and which == parameters.checkpoint
    return baseline
