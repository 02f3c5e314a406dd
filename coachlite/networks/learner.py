"""The one place that compiles: all of a lesson's updates run in a single call."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from coachlite.config.schedules import Schedule, rate_at, schedules_in
from coachlite.config.sections import ComputeSettings
from coachlite.environments.normalization import CLIP, RunningMoments
from coachlite.errors import RunError
from coachlite.memories.lesson import Lesson
from coachlite.networks.batch import Batch, Now
from coachlite.networks.network import Parameters
from coachlite.networks.optimizer import Signals
from coachlite.networks.transform import BatchTransform
from coachlite.system.process import keep_freed_memory
from coachlite.system.seeds import derive_seed

log = logging.getLogger(__name__)

# A loop's accumulator needs its size before the loop's body has said which signals it gives.
MAX_SIGNALS = 16


class Algorithm(Protocol):
    settings: Any

    def prepare(self, rollout: Batch, now: Now) -> Batch: ...

    def update(self, batch: Batch, now: Now) -> Signals: ...


def start_tensorflow(threads: int | None) -> int:
    """Sets the thread count, unless TensorFlow is running already. Returns it; 0 is TensorFlow's own choice."""
    keep_freed_memory()
    with contextlib.suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(threads or 1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
        # Networks of dense layers are too small to gain from a GPU, whose sums do not repeat exactly.
        tf.config.set_visible_devices([], "GPU")
    return tf.config.threading.get_intra_op_parallelism_threads()


class Learner:
    def __init__(
        self,
        algorithm: Algorithm,
        parameters: list[Parameters],
        *,
        compute: ComputeSettings,
        seed: int,
        normalizer: RunningMoments | None,
        transform: Callable[..., Any] | None,
    ) -> None:
        self.algorithm = algorithm
        self.parameters = parameters
        self.seed = seed
        self.normalizer = normalizer
        self.transform = BatchTransform(transform, seed) if transform else None
        self.mode = compute.compile
        if transform and self.mode == "xla":
            log.info(
                "XLA cannot compile agent.batch_transform, so this run uses a plain graph, which is slower."
            )
            self.mode = "graph"
        self.updates = 0
        self.traces = 0
        self._schedules: dict[str, Schedule] = schedules_in(algorithm.settings)
        self._signal_names: list[str] = []
        self._compiled: dict[tuple[str, ...], Any] = {}

    def learn(self, lesson: Lesson, step: int, total_steps: int) -> dict[str, float]:
        """Runs the lesson's updates, and returns their mean signals with the schedules' values."""
        rates = {name: rate_at(schedule, step, total_steps) for name, schedule in self._schedules.items()}
        inputs = {**lesson.columns, "_updates": np.int64(self.updates)}
        if rates:
            inputs["_rates"] = np.array(list(rates.values()), np.float32)
        if lesson.minibatches is not None:
            inputs["_minibatches"] = lesson.minibatches
        if self.normalizer:
            inputs["_statistics"] = np.stack([self.normalizer.centre, self.normalizer.scale])
        *means, weights_are_finite = self._call(inputs).numpy().tolist()
        self.updates += len(lesson.columns["reward"] if lesson.minibatches is None else lesson.minibatches)
        for parameters in self.parameters:
            parameters.forget_copy()
        if self.transform and self.transform.error:
            raise self.transform.error
        signals = dict(zip(self._signal_names, means, strict=False))
        if not (weights_are_finite and np.isfinite(sum(means))):
            source = next(
                (f"{name} is {value}" for name, value in signals.items() if not np.isfinite(value)), None
            )
            raise RunError(
                f"Learning diverged at step {step:,}: {source or 'a weight is not finite'}. "
                "A lower agent.learning_rate, or normalised observations and rewards, may help."
            )
        return signals | rates

    def _call(self, inputs: dict[str, Any]) -> tf.Tensor:
        names = tuple(sorted(inputs))
        tensors = [tf.constant(inputs[name]) for name in names]
        if names not in self._compiled:

            def run(*values: tf.Tensor) -> tf.Tensor:
                self.traces += 1
                return self._run(dict(zip(names, values, strict=True)))

            self._compiled[names] = run
            if self.mode != "eager":
                function = tf.function(run, jit_compile=self.mode == "xla", autograph=False)
                self._compiled[names] = function.get_concrete_function(*tensors)
        return self._compiled[names](*tensors)

    def _run(self, inputs: dict[str, tf.Tensor]) -> tf.Tensor:
        columns = Batch({name: value for name, value in inputs.items() if not name.startswith("_")})
        rates = dict(self.algorithm.settings) | {
            name: inputs["_rates"][i] for i, name in enumerate(self._schedules)
        }
        minibatches, statistics = inputs.get("_minibatches"), inputs.get("_statistics")
        if minibatches is not None:
            now = Now(inputs["_updates"] + 1, rates, derive_seed(self.seed, "prepare"))
            prepared = self.algorithm.prepare(_standardized(columns, statistics), now)
            # Minibatches begin raw again, since `batch_transform` comes before normalisation.
            prepared.update({name: columns[name] for name in _OBSERVATIONS if name in prepared})
            columns = prepared.flattened()

        def one_update(index: Any, sums: tf.Tensor) -> tuple[Any, tf.Tensor]:
            rows = index if minibatches is None else minibatches[index]
            batch = Batch({name: tf.gather(column, rows) for name, column in columns.items()})
            now = Now(
                inputs["_updates"] + tf.cast(index, tf.int64) + 1, rates, derive_seed(self.seed, "update")
            )
            if self.transform:
                batch = self.transform(batch, now.update)
            return index + 1, sums + self._packed(
                self.algorithm.update(_standardized(batch, statistics), now)
            )

        count = (columns.reward if minibatches is None else minibatches).shape[0]
        start = 0, tf.zeros(MAX_SIGNALS)
        _, sums = (
            one_update(*start)
            if count == 1
            else tf.while_loop(lambda i, _: i < count, one_update, start, parallel_iterations=1)
        )
        weights_sum = tf.add_n([tf.reduce_sum(parameters.flat) for parameters in self.parameters])
        return tf.concat([sums / count, [tf.cast(tf.math.is_finite(weights_sum), tf.float32)]], 0)

    def _packed(self, signals: Signals) -> tf.Tensor:
        if len(signals) > MAX_SIGNALS:
            raise RunError(f"An update may return at most {MAX_SIGNALS} signals, not {len(signals)}.")
        self._signal_names = list(signals)
        means = [tf.reduce_mean(tf.cast(value, tf.float32)) for value in signals.values()]
        return tf.stack(means + [0.0] * (MAX_SIGNALS - len(means)))


_OBSERVATIONS = ("observation", "next_observation")


def _standardized(batch: Batch, statistics: tf.Tensor | None) -> Batch:
    """`RunningMoments.standardize`, in the graph."""
    batch = Batch(batch)
    if statistics is not None:
        for name in _OBSERVATIONS:
            if name in batch:
                batch[name] = tf.clip_by_value((batch[name] - statistics[0]) * statistics[1], -CLIP, CLIP)
    return batch
