"""Records a policy's episodes, with optional noise, as a Minari dataset."""

import logging
import math
import os
import re
import shutil
import signal
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces
from scipy.special import ndtr, ndtri

from coachlite.config.sections import TuningParameters
from coachlite.datasets.sets import MinariPadding
from coachlite.environments.runner import Outcome, Runner
from coachlite.environments.spaces.actions import UNBOUNDED, DiscreteActions
from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.spaces.game import require_single_agent
from coachlite.errors import PresetError, RunError, import_extra
from coachlite.evaluation.evaluator import Evaluator
from coachlite.experiments.run import opened_agent
from coachlite.policy.exploration.outputs import (
    GaussianAction,
    Output,
    PointAction,
    Scores,
    SquashedGaussianAction,
)
from coachlite.policy.exploration.policies import Exploration
from coachlite.runs.results import Evaluation
from coachlite.system.seeds import derive_seed, stream
from coachlite.system.signals import StopRequest

log = logging.getLogger(__name__)

_HDF5_FILE = "main_data.hdf5"  # as Minari names it
_HDF5_OVERHEAD_BYTES, _BLOCK_BYTES = 8192, 2**20


class Behaviour(Exploration):
    """Takes a random action with probability `epsilon`, and otherwise the policy's action plus `noise`.

    It acts in one environment. The attribute `probability` holds the latest action's probability or, for a
    continuous action, its density in the environment's units. NaN means that the action has no density, or
    that the action has both discrete and continuous parts.
    """

    def __init__(
        self, actions: Any, rng: np.random.Generator, *, stochastic: bool, epsilon: float, noise: float
    ) -> None:
        super().__init__(None, actions, rng)
        self.stochastic, self.epsilon, self.noise = stochastic, epsilon, noise
        self.probability = math.nan

    def choose(self, output: Output, inputs: PolicyInput) -> np.ndarray:
        samples, mask = self.stochastic and not isinstance(output, PointAction), inputs.action_mask
        intended = output.sample(self.rng) if samples else output.greedy()
        if self.rng.random() < self.epsilon:
            action = self.actions.random(self.rng, 1, mask)
        else:
            action = self._with_noise(intended) if self.noise else intended
        if self.actions.kind == "hybrid":
            return action
        if isinstance(self.actions, DiscreteActions):
            own = self._sample_chance(output, action) if samples else np.array_equal(action, intended)
            uniform = np.zeros((1, self.actions.size if mask is None else mask.size))
            random = Scores(uniform, self.actions, mask).likelihood(action)[0]
        else:
            own = self._sample_density(output, action) if samples else self._noise_density(intended, action)
            random = (np.abs(action) <= 1).all() / 2.0**self.actions.size
        mixed = random if self.epsilon == 1 else self.epsilon * random + (1 - self.epsilon) * own
        self.probability = float(mixed / _unit_volume(self.actions))
        return action

    def _sample_chance(self, output: Output, action: np.ndarray) -> float:
        return output.likelihood(action)[0] if isinstance(output, Scores) else math.nan

    def _noise_range(self, intended: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the centre of the Gaussian noise, and that Gaussian's CDF at the two action bounds."""
        bound = 1.0 if self.actions.is_bounded else np.inf
        centre = np.clip(intended.astype(float), -bound, bound)
        return centre, ndtr((-bound - centre) / self.noise), ndtr((bound - centre) / self.noise)

    def _with_noise(self, intended: np.ndarray) -> np.ndarray:
        """Adds noise from a Gaussian that is truncated at the action bounds.

        Clipping an ordinary Gaussian would not do: an action clipped to a bound has no probability density.
        """
        centre, low, high = self._noise_range(intended)
        return (centre + self.noise * ndtri(self.rng.uniform(low, high))).astype(np.float32)

    def _noise_density(self, intended: np.ndarray, action: np.ndarray) -> float:
        if not self.noise:
            return math.nan
        centre, low, high = self._noise_range(intended)
        noisy = GaussianAction(centre, np.log([self.noise]))
        return noisy.likelihood(action)[0] / np.prod(high - low)

    def _sample_density(self, output: Output, action: np.ndarray) -> float:
        if self.noise or not isinstance(output, GaussianAction):
            return math.nan
        is_clipped = self.actions.is_bounded and not isinstance(output, SquashedGaussianAction)
        return math.nan if is_clipped else output.likelihood(action)[0]


def _unit_volume(actions: Any) -> float:
    """Returns the divisor that converts a density of encoded actions to the environment's units.

    The result is NaN if the actions have no density, because they are rounded or clipped.
    """
    if isinstance(actions, DiscreteActions):
        return 1.0
    if actions.is_whole:
        return math.nan
    low, high = actions.low.astype(float), actions.high.astype(float)
    if actions.is_bounded:
        return float(np.prod((high - low) / 2)) or math.nan
    return 1.0 if (np.abs([low, high]) >= UNBOUNDED).all() else math.nan


class _Step(NamedTuple):
    """The data of one reset or step. The last three fields are stored as Minari's `infos`."""

    observation: Any
    action: Any
    reward: float
    terminated: bool
    truncated: bool
    action_probability: float
    action_mask: np.ndarray | None
    measurements: np.ndarray | None


class DatasetWriter:
    """Writes one environment's episodes as a Minari dataset.

    The `with` block creates the dataset's folder, and removes the folder again if no episode was written.
    """

    def __init__(self, path: Path) -> None:
        self._minari = import_extra("minari", extra="offline", purpose="Recording a dataset")
        import_extra("h5py", extra="offline", purpose="Recording a dataset")
        self.path = path
        self.algorithm = "human"
        self.behaviour: Behaviour | None = None  # gives the probability of each action
        self.episodes = self.steps = 0
        self.has_probabilities = False
        self._storage: Any = None
        self._steps: list[_Step] = []

    def __enter__(self) -> Self:
        try:
            self.path.mkdir(parents=True)
        except FileExistsError as error:
            raise PresetError(f"{error.filename} already exists. Give the dataset a new folder.") from None
        except OSError as error:
            raise PresetError(f"Cannot make {self.path}: {error.strerror}.") from None
        return self

    def __exit__(self, *exception: object) -> None:
        if not self.episodes:
            shutil.rmtree(self.path, ignore_errors=True)

    def __str__(self) -> str:
        if not self.episodes:
            return "No episode finished, so no dataset was written."
        episodes = f"{self.episodes:,} episode{'s' * (self.episodes != 1)}"
        return f"Wrote {episodes}, {self.steps:,} steps in all, to {self.path}"

    def see(self, runner: Runner, action: Any, outcome: Outcome) -> None:
        env = runner.env
        if action is None:
            self._steps, self._padding = [], MinariPadding(env, runner.spaces)
            self._spaces = self._padding.space, env.action_space
        mask = self._padding.mask(outcome.action_mask)
        self._steps.append(
            _Step(
                self._padding.observation(env.observation),
                action,
                outcome.reward,
                outcome.terminated,
                outcome.truncated,
                self.behaviour.probability if self.behaviour and action is not None else np.nan,
                None if mask is None else mask.astype(np.int8),
                outcome.measurements,
            )
        )

    def end_episode(self) -> None:
        """Writes the steps since the last reset.

        Ctrl-C takes effect only after the write, since a partial write would corrupt the file.
        """
        request = StopRequest()
        try:
            with request.listening():
                self._write(dict(zip(_Step._fields, zip(*self._steps, strict=True), strict=True)))
        except OSError as error:
            raise RunError(f"Cannot write to {self.path}: {error.strerror or error}.") from error
        if request.signal_number:
            signal.raise_signal(request.signal_number)

    def _write(self, columns: dict[str, Any]) -> None:
        observation_space, action_space = self._spaces
        terminations, truncations = np.array(columns["terminated"][1:]), np.array(columns["truncated"][1:])
        truncations[-1] |= not terminations[-1]  # an episode that did not terminate counts as truncated
        infos = {
            name: np.array(columns[name])
            for name in ("action_mask", "measurements")
            if columns[name][0] is not None
        }
        self.has_probabilities = not np.isnan(columns["action_probability"][1:]).any()
        if self.has_probabilities:
            infos["action_probability"] = np.array(columns["action_probability"])
        episode = self._minari.data_collector.EpisodeBuffer(
            observations=_stacked(observation_space, columns["observation"]),
            actions=_stacked(action_space, columns["action"][1:]),
            rewards=np.array(columns["reward"][1:]),
            terminations=terminations,
            truncations=truncations,
            infos=infos,
        )
        self._storage = self._storage or self._new_storage()
        arrays = [episode.observations, episode.actions, episode.rewards, terminations, truncations, infos]
        _reserve(self._storage.data_path / _HDF5_FILE, _most_bytes(arrays))
        self._storage.update_episodes([episode])
        self.episodes += 1
        self.steps += len(episode)

    def _new_storage(self) -> Any:
        storage = self._minari.dataset.minari_storage.MinariStorage.new(
            (self.path / "data").absolute(), *self._spaces, jpeg_encoding=False
        )
        name = re.sub(r"[^-\w]", "_", self.path.name)
        storage.update_metadata(
            {
                "dataset_id": name if re.search(r".-v\d+$", name) else f"{name}-v0",
                "minari_version": self._minari.__version__,
                "algorithm_name": self.algorithm,
                **self._padding.metadata,
            }
        )
        return storage


def collect(
    tuning_parameters: TuningParameters,
    dataset: DatasetWriter,
    num_episodes: int,
    *,
    stochastic: bool = False,
    epsilon: float = 0.0,
    noise: float = 0.0,
) -> Evaluation:
    require_single_agent(
        tuning_parameters.spaces, "A dataset holds a single agent's steps, and this run has several."
    )
    actions = tuning_parameters.spaces.actions
    if noise and actions.kind != "continuous":
        raise PresetError(f"--noise is for continuous actions, and these are {actions.kind}. Use --epsilon.")
    seed = derive_seed(tuning_parameters.seed, "collect")
    dataset.algorithm = tuning_parameters.agent.type
    dataset.behaviour = Behaviour(
        actions, stream(seed, "actions"), stochastic=stochastic, epsilon=epsilon, noise=noise
    )
    with (
        opened_agent(tuning_parameters) as agent,
        Evaluator(tuning_parameters, agent, in_turn=True, viewers=[dataset]) as evaluator,
    ):
        evaluation = evaluator.evaluate(
            num_episodes, seed, exploration=dataset.behaviour, on_episode=lambda _: dataset.end_episode()
        )
    if actions.kind == "hybrid":
        log.info("No probabilities are recorded for actions with discrete and continuous parts.")
    elif not dataset.has_probabilities:
        log.info(
            "These actions have no probability density, so none was recorded. "
            "--noise without --stochastic gives real-valued actions one."
        )
    return evaluation


def _most_bytes(arrays: Any) -> int:
    """Returns an upper bound on the nested arrays' size in HDF5, including chunk padding and indexes."""
    if isinstance(arrays, np.ndarray):
        return 2 * arrays.nbytes + _HDF5_OVERHEAD_BYTES
    return _HDF5_OVERHEAD_BYTES + sum(
        map(_most_bytes, arrays.values() if isinstance(arrays, dict) else arrays)
    )


def _reserve(path: Path, count: int) -> None:
    """Appends `count` zero bytes to an HDF5 file, so that a full disk is noticed before HDF5 writes.

    HDF5 corrupts a file if the disk fills during a write. HDF5 later removes the unused bytes.
    """
    size, keeps_padding = path.stat().st_size, False
    try:
        with path.open("ab") as file:
            for start in range(0, count, _BLOCK_BYTES):
                file.write(bytes(min(_BLOCK_BYTES, count - start)))
        # If the file was empty, the zeros are removed again: HDF5 would reject a file of only zeros as
        # damaged.
        keeps_padding = size > 0
    finally:
        if not keeps_padding:
            os.truncate(path, size)


def _stacked(space: Any, values: Any) -> Any:
    """Stacks `values` into one array for each leaf of `space`, nested as the space is."""
    if isinstance(space, spaces.Dict):
        return {key: _stacked(inner, [value[key] for value in values]) for key, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_stacked(inner, [value[index] for value in values]) for index, inner in enumerate(space))
    given = np.array([np.reshape(value, space.shape) for value in values])
    stored = given.astype(space.dtype)
    # Pixel values may lose their fractions here. That is safe, because an earlier check refuses images on the
    # wrong scale, such as 0 to 1.
    is_image = space.dtype == np.uint8 and len(space.shape) > 1
    if stored.dtype.kind != "f" and not np.array_equal(stored, np.floor(given) if is_image else given):
        raise PresetError(
            f"The environment gives values that its space {space!r:.80} cannot hold, so the dataset would "
            "have others. Declare a Box of float32."
        )
    return stored
