"""Holding a written file against the live policy.

Actions alone would tell little: a tie may fall either way, and a policy that always pushes left hides any
fault. So the file's prediction must be near the live one, and its action the one that this prediction gives.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from coachlite.agents.agent import Agent, HookPolicy
from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.spaces.nesting import at
from coachlite.environments.spaces.sets import widened
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import PresetError, one_line
from coachlite.experiments.export.examples import ALLOWED, EPISODES, STEPS, made_up_step, observation_of
from coachlite.experiments.export.formats import Arrays, Runner
from coachlite.experiments.export.interface import PREDICTION, Interface
from coachlite.policy.exploration.outputs import EnsembleValues, HybridAction, Output, Scores
from coachlite.policy.exploration.policies import Greedy

TOLERANCE = 1e-5  # of the actions' range, or of the largest score
# Large inputs make float32 itself coarser than that. This multiplies what the weights' last bits change.
_ROUNDING_ALLOWANCE = 10
_SPREADS = 0.1, 1, 3, 30
_IS_GIVEN = "is_given"  # a prediction's entries but for those of empty slots, which the live policy skips


class Agreement(NamedTuple):
    observations: int
    largest_difference: float  # in the units of `TOLERANCE`


class _Noting(Greedy):
    prediction: Any = None

    def choose(self, output: Output, inputs: PolicyInput) -> np.ndarray:
        if isinstance(output, Scores):
            (self.prediction,) = output.heads if isinstance(output, EnsembleValues) else output.scores
        else:
            (self.prediction,) = output.choices if isinstance(output, HybridAction) else output.greedy()
        return super().choose(output, inputs)


class _WatchedPolicy(HookPolicy):
    """What `load_policy` gives, with a look at each prediction."""

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent, RunPhase.TEST)
        self._greedy = self.watch = _Noting(None, self._greedy.actions, self._greedy.rng)


def check(agent: Agent, interface: Interface, run: Runner) -> Agreement:
    rng, largest = np.random.default_rng(0), 0.0
    for spread in _SPREADS:
        steps = [made_up_step(agent, interface, spread, rng) for _ in range(STEPS)]
        live = _play_live(agent, interface, steps)
        if not np.isfinite(live[PREDICTION]).all():
            raise _refusal(agent, "its network gives values that are not finite")
        if not _follows(agent, interface, live, steps):
            raise _refusal(agent, "it does not always take the action that its network prefers")

        exported = _play_exported(run, interface, steps)
        scale = _scale(agent, live[PREDICTION])
        difference = np.abs(exported[PREDICTION] - live[PREDICTION]).max(where=live[_IS_GIVEN], initial=0)
        limit = TOLERANCE * scale
        if difference > limit:
            with _last_bits_changed(agent, rng):
                nudged = _play_live(agent, interface, steps)[PREDICTION]
            limit += _ROUNDING_ALLOWANCE * np.abs(nudged - live[PREDICTION]).max()
        if not difference <= limit:
            raise _refusal(
                agent,
                f"the file's network differs from the live policy's by {difference:.2g}, "
                f"on a scale of {scale:.2g}",
            )
        if not _follows(agent, interface, exported, steps):
            raise _refusal(agent, "the file does not take the action that its network prefers")
        largest = max(largest, float(difference / scale))
    return Agreement(len(_SPREADS) * STEPS * EPISODES, largest)


def _play_live(agent: Agent, interface: Interface, steps: list[Arrays]) -> Arrays:
    """Actions and predictions, with the rows of one step after those of another."""
    policies = [_WatchedPolicy(agent) for _ in range(EPISODES)]
    beside_observation = {"action_mask", "measurements"} & {port.name for port in interface.inputs}
    actions, predictions = [], []
    for inputs in steps:
        for row, policy in enumerate(policies):
            named: Any = {name: inputs[name][row] for name in beside_observation}
            policy.watch.prediction = None
            try:
                actions.append(policy.act(observation_of(inputs, agent, interface, row), **named))
            except Exception as error:
                raise _refusal(agent, f"given only the file's inputs, it raises {one_line(error)}") from error
            if policy.watch.prediction is None:
                raise _refusal(agent, "it chooses some actions without its network")
            predictions.append(policy.watch.prediction)
    space, width = agent.spaces.actions, predictions[0].shape[-1]
    if space.selects is not None:
        width = steps[0][ALLOWED].shape[1] * (1 + (space.continuous.size if space.continuous else 0))
        predictions = [each[..., :width] for each in predictions]  # a user's agent scores the padding too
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
        batches = slice(1), slice(1, None)  # of two sizes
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


def _follows(agent: Agent, interface: Interface, played: Arrays, steps: list[Arrays]) -> bool:
    """Whether each action is the one that the live policy makes of such a prediction."""
    actions, chosen, mask = agent.spaces.actions, played[PREDICTION], _joined(steps).get(ALLOWED)
    rounding = 2.0
    if actions.kind == "hybrid":
        rounding += len(actions.sizes) * float(np.abs(chosen).max())  # in the sum of the choices' means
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


def _scale(agent: Agent, predictions: np.ndarray) -> float:
    largest = float(np.abs(predictions).max())
    if agent.spaces.actions.discrete:
        return largest or 1.0
    return 2.0 if agent.spaces.actions.is_bounded else max(largest, 2.0)


@contextlib.contextmanager
def _last_bits_changed(agent: Agent, rng: np.random.Generator) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for network in agent.weights.networks().values():
            state, flat = network.get_state(), network.flat.numpy()
            undo.callback(network.set_state, state)
            nudged = np.nextafter(flat, rng.integers(2, size=flat.shape, dtype=bool) * (2 * flat))
            network.set_state(state | {"weights": network.split(nudged)})
        yield


def own_acting_code(agent: Agent) -> list[str]:
    """The user's methods that take part in acting, and that no file holds."""
    methods = (getattr(agent, name, None) for name in ("act", "standardized", "choose_action"))
    return [each.__qualname__ for each in methods if each and not each.__module__.startswith("coachlite.")]


def _refusal(agent: Agent, reason: str) -> PresetError:
    own = own_acting_code(agent)
    cause = f" An export cannot hold what {' and '.join(own)} does in Python." if own else ""
    return PresetError(f"{agent.settings.type} cannot be exported: {reason}.{cause} Nothing was written.")
