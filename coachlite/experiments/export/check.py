"""Checks that an exported file behaves like the live policy, which is the policy running in coachlite.

The inputs are random, since the environment may not be installed. Comparing only the actions would prove
little: rounding can break a tie either way, and a policy that always takes one action hides any error. So the
file's network output must be near the live policy's, and the file must take the action that its own output
selects.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from coachlite.agents.agent import Agent
from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.spaces.masks import holds_mask
from coachlite.environments.spaces.nesting import at, nested
from coachlite.environments.spaces.sets import widened
from coachlite.errors import PresetError, one_line
from coachlite.experiments.export.formats import PREDICTION, Arrays, Runner
from coachlite.experiments.export.interface import Interface
from coachlite.experiments.export.sets import Part
from coachlite.policy.exploration.outputs import EnsembleValues, HybridAction, Output, Scores
from coachlite.policy.exploration.policies import Greedy
from coachlite.policy.normalization import RunningMoments
from coachlite.policy.teams import acting_for

EPISODES, STEPS = 12, 6
# In the dict of random inputs, this key holds the mask of the actions that are allowed.
ALLOWED = "allowed"
# The largest acceptable difference between the file's network output and the live policy's. It is a share of
# the action range or, for discrete actions, of the largest output.
TOLERANCE = 1e-5
# With large inputs, float32 rounding alone can exceed `TOLERANCE`. The check then measures how far the output
# moves when the last bit of each weight is changed, and adds this multiple of that distance to the limit.
_ROUNDING_ALLOWANCE = 10
_SPREADS = 0.1, 1, 3, 30
# In the result of `_play_live`, this key holds a mask that is true for real predictions and false for
# padding.
_IS_GIVEN = "is_given"


class Agreement(NamedTuple):
    observations: int
    largest_difference: float  # on the same scale as `TOLERANCE`


class _Recording(Greedy):
    prediction: Any = None

    def choose(self, output: Output, inputs: PolicyInput) -> np.ndarray:
        if isinstance(output, Scores):
            (self.prediction,) = output.heads if isinstance(output, EnsembleValues) else output.scores
        else:
            (self.prediction,) = output.choices if isinstance(output, HybridAction) else output.greedy()
        return super().choose(output, inputs)


def check(agent: Agent, seat: str, interface: Interface, run: Runner) -> Agreement:
    """Raises `PresetError` unless `run`, the loaded file, takes the same actions as the agent.

    In a game of several players, `seat` names the player whose policy was exported.
    """
    normalizer, actions = acting_for(agent.current_policy(), seat).normalizer, interface.spaces.actions
    rng, largest = np.random.default_rng(0), 0.0
    for spread in _SPREADS:
        steps = [_random_step(interface, normalizer, spread, rng) for _ in range(STEPS)]
        live = _play_live(agent, seat, interface, steps)
        if not np.isfinite(live[PREDICTION]).all():
            raise _refusal(agent, "its network gives values that are not finite")
        if not _follows(interface, live, steps):
            raise _refusal(agent, "it does not always take the action that its network prefers")

        exported = _play_exported(run, interface, steps)
        scale = _scale(actions, live[PREDICTION])
        difference = np.abs(exported[PREDICTION] - live[PREDICTION]).max(where=live[_IS_GIVEN], initial=0)
        limit = TOLERANCE * scale
        if difference > limit:
            with _last_bits_changed(agent, rng):
                nudged = _play_live(agent, seat, interface, steps)[PREDICTION]
            limit += _ROUNDING_ALLOWANCE * np.abs(nudged - live[PREDICTION]).max()
        if not difference <= limit:
            raise _refusal(
                agent,
                f"the file's network differs from the live policy's by {difference:.2g}, "
                f"on a scale of {scale:.2g}",
            )
        if not _follows(interface, exported, steps):
            raise _refusal(agent, "the file does not take the action that its network prefers")
        largest = max(largest, float(difference / scale))
    return Agreement(len(_SPREADS) * STEPS * EPISODES, largest)


def _play_live(agent: Agent, seat: str, interface: Interface, steps: list[Arrays]) -> Arrays:
    """Returns the live policy's actions and predictions, with the rows of all steps concatenated."""
    space, policies = (
        interface.spaces.actions,
        [acting_for(agent.current_policy(), seat) for _ in range(EPISODES)],
    )
    recording = _Recording(None, space, np.random.default_rng(0))
    beside_observation = {"action_mask", "measurements"} & {port.name for port in interface.inputs}
    actions, predictions = [], []
    for inputs in steps:
        for row, policy in enumerate(policies):
            named: Any = {name: inputs[name][row] for name in beside_observation}
            policy.greedy, recording.prediction = recording, None
            try:
                actions.append(policy.act(_observation_of(inputs, interface, row), **named))
            except Exception as error:
                raise _refusal(agent, f"given only the file's inputs, it raises {one_line(error)}") from error
            if recording.prediction is None:
                raise _refusal(agent, "it chooses some actions without its network")
            predictions.append(recording.prediction)
    width = predictions[0].shape[-1]
    if ALLOWED in steps[0]:
        width = steps[0][ALLOWED].shape[1] * (1 + (space.continuous.size if space.continuous else 0))
        # A custom agent may also output values for a set's padding, so those values are dropped.
        predictions = [each[..., :width] for each in predictions]
    return {
        **{
            port.name: np.array([at(each, path) for each in actions])
            for port, (path, _) in zip(interface.actions, space.leaves, strict=True)
        },
        PREDICTION: np.array([widened(each, width) for each in predictions]),
        _IS_GIVEN: np.array([widened(np.ones(each.shape, bool), width) for each in predictions]),
    }


def _play_exported(run: Runner, interface: Interface, steps: list[Arrays]) -> Arrays:
    state = {
        port.name: np.zeros((EPISODES, *port.shape), port.dtype)
        for port in interface.inputs
        if port.name == "state"
    }
    results = []
    for inputs in steps:
        batches = slice(1), slice(1, None)  # tests two different batch sizes
        outputs = _joined(
            [
                run({port.name: (inputs | state)[port.name][rows] for port in interface.inputs})
                for rows in batches
            ]
        )
        state = state and {"state": outputs.pop("next_state")}
        results.append(outputs)
    return _joined(results)


def _joined(batches: list[Arrays]) -> Arrays:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def _follows(interface: Interface, played: Arrays, steps: list[Arrays]) -> bool:
    """Returns whether every action in `played` is the greedy choice from the network output beside it."""
    actions, chosen, mask = interface.spaces.actions, played[PREDICTION], _joined(steps).get(ALLOWED)
    rounding = 2.0
    if actions.kind == "hybrid":
        # Allow for more rounding error, since the continuous values are averaged over the discrete parts.
        rounding += len(actions.sizes) * float(np.abs(chosen).max())
        chosen = HybridAction(chosen, np.zeros(0), actions, mask).greedy()
    elif actions.discrete:
        chosen = (EnsembleValues if chosen.ndim == 3 else Scores)(chosen, actions, mask).greedy()
    by_leaf = actions.by_leaf(actions.decode_batch(chosen))
    for port, (_, leaf), expected in zip(interface.actions, actions.leaves, by_leaf, strict=True):
        slack = 0
        if expected.dtype.kind == "f":
            magnitude = np.abs(expected) + (np.abs(leaf.centre) + leaf.half_range).reshape(leaf.low.shape)
            coarsest = max(np.finfo(expected.dtype).eps, np.finfo(np.float32).eps * bool(actions.discrete))
            slack = rounding * coarsest * magnitude
        if not (np.abs(played[port.name].astype(float) - expected) <= slack).all():
            return False
    return True


def _scale(actions: Any, predictions: np.ndarray) -> float:
    largest = float(np.abs(predictions).max())
    if actions.discrete:
        return largest or 1.0
    return 2.0 if actions.is_bounded else max(largest, 2.0)


@contextlib.contextmanager
def _last_bits_changed(agent: Agent, rng: np.random.Generator) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for network in agent.weights.networks().values():
            state, flat = network.get_state(), network.flat.numpy()
            undo.callback(network.set_state, state)
            nudged = np.nextafter(flat, rng.integers(2, size=flat.shape, dtype=bool) * (2 * flat))
            network.set_state(state | {"weights": network.split(nudged)})
        yield


def _refusal(agent: Agent, reason: str) -> PresetError:
    own = agent.own_hooks().values()
    cause = f" An export cannot hold what {' and '.join(own)} does in Python." if own else ""
    return PresetError(f"{agent.settings.type} cannot be exported: {reason}.{cause} Nothing was written.")


def _random_step(interface: Interface, normalizer: Any, spread: float, rng: np.random.Generator) -> Arrays:
    """Returns random values for every input except `state`, with a row for each episode.

    Values lie about `spread` standard deviations from their mean in training. If the run kept no statistics,
    the mean is 0 and the standard deviation is 1.
    """
    spaces, values = interface.spaces, functools.partial(_values, spread=spread, rng=rng)
    inputs, ordinary = {}, getattr(normalizer, "ordinary", normalizer)
    for part, port in zip(interface.parts, interface.observations, strict=True):
        inputs[port.name] = (
            values(spaces.observations, ordinary, part).reshape(-1, *port.shape).astype(port.dtype)
        )
    items, allowed = interface.set_inputs.random_inputs(EPISODES, normalizer, values, rng)
    if allowed is not None:
        inputs[ALLOWED] = allowed
    elif spaces.masked:
        draws = [rng.random((EPISODES, size)) for size in spaces.actions.sizes]
        flags = [(draw > 0.4) | (draw == draw.max(-1, keepdims=True)) for draw in draws]
        inputs[ALLOWED] = inputs["action_mask"] = np.concatenate(flags, -1)
        if spaces.mask_in_observation:
            inputs |= _observed_mask(interface, inputs["action_mask"])
    if moments := interface.measurements:
        inputs["measurements"] = _around(moments, spread, rng).astype(np.float32)
    return inputs | items


def _observed_mask(interface: Interface, mask: np.ndarray) -> dict[str, np.ndarray]:
    """Returns values for the inputs that carry the action mask, when the mask is part of the observation.

    If frames are stacked, the newest frame gets `mask` and the older frames get its inverse. A file that
    reads the wrong frame then fails the check.
    """
    ports = [
        port for part, port in zip(interface.parts, interface.observations, strict=True) if holds_mask(part)
    ]
    sizes = np.array([np.prod(port.shape, dtype=int) for port in ports])
    frames = sizes.sum() // mask.shape[1]
    newest = np.split(mask, np.cumsum(sizes // frames)[:-1], -1)
    return {
        port.name: np.hstack([*[~flags] * (frames - 1), flags]).reshape(-1, *port.shape).astype(port.dtype)
        for port, flags in zip(ports, newest, strict=True)
    }


def _values(
    observations: Any, normalizer: RunningMoments | None, part: Part, spread: float, rng: np.random.Generator
) -> np.ndarray:
    size = int(np.prod(part["shape"]))
    if part["kind"] == "choices":
        return part["starts"] + rng.integers(part["sizes"], size=(EPISODES, size))
    if part["kind"] == "image":
        brightness = rng.uniform(0, 255, (EPISODES, 1))
        return np.clip(rng.normal(brightness, 64 * spread, (EPISODES, size)), 0, 255)
    if normalizer is None:
        return rng.normal(0, spread, (EPISODES, size))
    own, span = next(each for each in observations.spans if each[0]["path"] == part["path"])
    newest_frame = _around(normalizer, spread, rng)[:, span][:, -size:]
    # Frame stacking can make a uint8 vector count as an image. The normaliser's statistics are then for
    # values divided by 255, so the random values are multiplied by 255.
    return np.clip(np.rint(255 * newest_frame), 0, 255) if own["kind"] == "image" else newest_frame


def _around(moments: RunningMoments, spread: float, rng: np.random.Generator) -> np.ndarray:
    return rng.normal(moments.mean, spread * np.sqrt(moments.variance), (EPISODES, len(moments.mean)))


def _observation_of(inputs: Arrays, interface: Interface, row: int) -> Any:
    """Rebuilds a nested observation from one row of `inputs`.

    A Tuple space is represented as a dict keyed by position, and a set of items as an array.
    """
    ports = zip(interface.parts, interface.observations, strict=True)
    parts = [(part["path"], inputs[port.name][row]) for part, port in ports]
    parts += interface.set_inputs.of_row(inputs, row)
    return nested([path for path, _ in parts], [values for _, values in parts])
