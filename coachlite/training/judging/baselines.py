"""What a policy is held against: chance, a constant, another run's policy, or a rule of the user's."""

import contextlib
import copy
import inspect
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coachlite.config import imports
from coachlite.config.document import Document, Origin
from coachlite.config.references import anchor_imports
from coachlite.config.sections import TuningParameters
from coachlite.config.yaml_files import read_document
from coachlite.environments.methods import accepts
from coachlite.environments.runner import failure
from coachlite.environments.spaces.actions import Decoded
from coachlite.environments.spaces.description import Situation, Spaces, stack
from coachlite.environments.spaces.observations import Observations
from coachlite.errors import PresetError, UserCodeError, suggest
from coachlite.policy.constant import repeated
from coachlite.policy.exploration.policies import Exploration
from coachlite.policy.policy import Policy
from coachlite.runs import checkpoints
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import POLICY
from coachlite.training.algorithm import Player

log = logging.getLogger(__name__)


class Turn(NamedTuple):
    """All that a policy may act on. Each part has a row for each copy that is still playing."""

    copies: np.ndarray
    situation: Situation
    raw_observations: Callable[[], list[Any]]
    exploration: Exploration


class Baseline(ABC):
    plays_in_turn = False  # one episode after another, where the environment allows
    is_the_policy = False  # which then draws the same actions as the one that is judged

    def __init__(self, name: str, spaces: Spaces) -> None:
        self.name, self.spaces = name, spaces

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
        return self._player.act(turn.situation, turn.exploration)[0]


class Random(Baseline):
    def act(self, turn: Turn) -> np.ndarray:
        return self.spaces.actions.random(turn.exploration.rng, len(turn.copies), turn.situation.action_mask)


class Constant(Baseline):
    action: np.ndarray  # once it is chosen

    def act(self, turn: Turn) -> np.ndarray:
        return repeated(self.spaces.actions, self.action, len(turn.copies), turn.situation.action_mask)


class Trained(Baseline):
    """Another run's policy, with its own filters."""

    def __init__(self, name: str, spaces: Spaces, policy: Policy) -> None:
        super().__init__(name, spaces)
        self._policy, theirs = policy, policy._agent.spaces
        Spaces(_unfiltered(spaces), spaces.actions).require_same(
            _unfiltered(theirs), theirs.actions, f"the baseline {name}"
        )
        if theirs.measurements_size not in (0, spaces.measurements_size):
            raise PresetError(f"The baseline {name} needs measurements that this environment does not give.")

    def begin(self, count: int) -> None:
        self._frames: list[tuple[Any, ...]] = [()] * count

    def act(self, turn: Turn) -> np.ndarray:
        encoded = []
        for index, observation in zip(turn.copies, turn.raw_observations(), strict=True):
            row, self._frames[index] = self._policy._encode(observation, self._frames[index], False)
            encoded.append(row)
        situation = turn.situation._replace(observation=stack(encoded))
        return self._policy._agent.act(situation, turn.exploration)[0]


def _unfiltered(spaces: Spaces) -> Observations:
    return Observations(spaces.unfiltered) if spaces.unfiltered else spaces.observations


class Rule(Baseline):
    """A function, or a class or an object with `act` and `reset`. Each copy has an object of its own."""

    plays_in_turn = True  # even a function may remember the step before

    def __init__(self, name: str, spaces: Spaces, source: Any) -> None:
        super().__init__(name, spaces)
        self._source, self._has_warned = source, False
        if isinstance(source, type) and not accepts(source):
            raise PresetError(f"The baseline {name} is a class, so it must need no arguments to be made.")
        with self._blamed():
            self._actors = [source() if isinstance(source, type) else source]
        act, self._takes_mask = _act_of(self._actors[0]), False
        with contextlib.suppress(TypeError, ValueError):  # compiled code need not tell its arguments
            self._takes_mask = "action_mask" in inspect.signature(act).parameters
        if not accepts(act, None, **self._mask_argument(None)):
            raise PresetError(
                f"The baseline {name} must be a function of the observation, and optionally of action_mask, "
                "or a class with such a method `act` and with `reset`."
            )

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise failure(f"The baseline {self.name}", error) from error

    def begin(self, count: int) -> None:
        is_class = isinstance(self._source, type)
        with self._blamed():
            if is_class and not hasattr(self._actors[0], "reset"):
                self._actors = []  # so that no episode inherits from the last
            while len(self._actors) < count:
                self._actors.append(self._source() if is_class else copy.deepcopy(self._source))
            for actor in self._actors[:count]:
                if hasattr(actor, "reset"):
                    actor.reset()

    def _mask_argument(self, mask: np.ndarray | None) -> dict[str, Any]:
        if not self._takes_mask:
            return {}
        if not (actions := self.spaces.actions).discrete:
            return {"action_mask": None}
        return {"action_mask": actions.decode_mask(np.ones(actions.size, bool) if mask is None else mask)}

    def act(self, turn: Turn) -> np.ndarray:
        chosen, masks = [], turn.situation.action_mask
        for row, observation in enumerate(turn.raw_observations()):
            mask = shown = None if masks is None else masks[row]
            if (
                mask is not None and (selects := self.spaces.actions.selects) is not None
            ):  # a flag for each item
                shown = mask[
                    : self.spaces.observations.present(turn.situation.observation[row], selects).sum()
                ]
            with self._blamed():
                act = _act_of(self._actors[turn.copies[row]])
                given = act(copy.deepcopy(observation), **self._mask_argument(shown))
            chosen.append(self._checked(given, mask))
        return np.array(chosen).view(Decoded)

    def _checked(self, given: Any, mask: np.ndarray | None) -> np.ndarray:
        actions = self.spaces.actions
        if (action := actions.conformed(given)) is None:
            raise UserCodeError(
                f"The baseline {self.name} gave {given!r:.80}, which is outside the action space: {actions}."
            )
        if mask is not None and not self._has_warned and not actions.allows(action, mask):
            self._has_warned = True
            log.warning(
                "The baseline %s took action %s, which the mask forbids. To heed the mask, give it the "
                "argument action_mask.",
                self.name,
                given if actions.has_parts else action,
            )
        return action


def _act_of(actor: Any) -> Any:
    return getattr(actor, "act", actor)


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
        return Trained(name, spaces, source)
    if not isinstance(source, str | Path):
        return Rule(name, spaces, source)
    if source in _BY_NAME:
        return _BY_NAME[str(source)](name, spaces)
    if isinstance(source, str) and ":" in source and not Path(source).exists():
        return Rule(name, spaces, _imported(source))
    return _of_run(name, Path(source), parameters)


_BY_NAME: dict[str, type[Random | Constant]] = {"random": Random, "constant": Constant}


def _imported(reference: str) -> Any:
    """As a preset in the working folder would find it."""
    document = Document({"baseline": reference}, {(): Origin("--baseline")})
    anchor_imports(document)
    for entry in document.data["imports"]:
        imports.import_entry(entry)
    return imports.resolve(document.data["baseline"])


def _of_run(name: str, path: Path, parameters: TuningParameters) -> Baseline:
    which = parameters.checkpoint if parameters.checkpoint in ("last", "best") else "last"
    if (path / checkpoints.POLICY).is_file():
        path, which = path.resolve().parent.parent, str(path)
    from coachlite.experiments.policy import open_policy  # the one upward import: a run may need its agent

    try:
        run_dir, policy = open_policy(path, which)
    except PresetError as error:
        if path.exists():
            raise PresetError(f"The baseline {name}: {error}") from None
        raise PresetError(
            f"There is no baseline {name}{suggest(name, _BY_NAME)} Give random, constant, a run, "
            "or module:Name for a function or class of your own."
        ) from None
    baseline, env = Trained(name, parameters.spaces, policy), parameters.env
    is_same_run = parameters.run_dir is not None and parameters.run_dir.resolve() == run_dir.resolve()
    baseline.is_the_policy = is_same_run and which == parameters.checkpoint
    preset = RunFolder(run_dir).preset
    frame_skip = read_document(preset).value("env.frame_skip") if preset.is_file() else None
    if frame_skip not in (None, env.frame_skip) or list(policy.settings.wrappers) != [
        *map(str, env.wrappers)
    ]:
        log.warning(
            "The baseline %s was trained with another env.frame_skip or other env.wrappers. It plays with "
            "those of the policy, and may do worse for it.",
            name,
        )
    return baseline
