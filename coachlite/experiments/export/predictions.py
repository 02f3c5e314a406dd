"""Each `predict` that agents have in NumPy, again in the graph."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from coachlite.agents.agent import Agent
from coachlite.agents.continuous.ddpg import DDPGAgent
from coachlite.agents.continuous.naf import NAFAgent
from coachlite.agents.policy.family import PolicyOptimizationAgent
from coachlite.agents.policy.wiring import Recurrent
from coachlite.agents.value.bootstrapped import BootstrappedDQNAgent
from coachlite.agents.value.dfp import DFPAgent
from coachlite.agents.value.family import ValueOptimizationAgent
from coachlite.agents.value.nec import NECAgent
from coachlite.errors import PresetError
from coachlite.networks.network import Network
from coachlite.policy.exploration.outputs import SquashedGaussianAction
from coachlite.policy.normalization import CLIP, RunningMoments

# From an agent and its inputs to scores, an ensemble's [batch, head, action], or actions in [-1, 1].
Prediction = Callable[[Any, tf.Tensor], tf.Tensor]


def standardized(values: tf.Tensor, moments: RunningMoments) -> tf.Tensor:
    return tf.clip_by_value((values - moments.centre) * moments.scale, -CLIP, CLIP)


def _run(network: Network, x: tf.Tensor) -> tf.Tensor:
    return network.run_layers([network.acting], x)


def _likeliest(agent: PolicyOptimizationAgent, outputs: tf.Tensor) -> tf.Tensor:
    logits_or_mean = outputs[:, : agent.spaces.actions.size]
    is_squashed = issubclass(agent.output_kind(agent.spaces), SquashedGaussianAction)
    return tf.tanh(logits_or_mean) if is_squashed else logits_or_mean


def _ensemble(agent: BootstrappedDQNAgent, x: tf.Tensor) -> tf.Tensor:
    values = _run(agent.q, x)
    return tf.transpose(values + _run(agent.prior, x) if agent.prior else values, [0, 2, 1])


_PREDICTIONS: dict[Any, Prediction] = {
    ValueOptimizationAgent.predict: lambda agent, x: _run(agent.q, x),
    BootstrappedDQNAgent.predict: _ensemble,
    DFPAgent.predict: lambda agent, x: tf.reduce_sum(_run(agent.predictor, x) * agent.worth(), -1),
    PolicyOptimizationAgent.predict: lambda agent, x: _likeliest(agent, _run(agent.policy, x)),
    DDPGAgent.predict: lambda agent, x: _run(agent.policy, x),
    NAFAgent.predict: lambda agent, x: tf.tanh(_run(agent.q, x)[:, : agent.spaces.actions.size]),
}

_REFUSALS: dict[Any, str] = {
    NECAgent.predict: "it averages the nearest entries of its dictionaries, and which are nearest turns on "
    "rounding, so another runtime would not give the same values",
}


def prediction_of(agent: Agent) -> Prediction:
    predict = type(agent).predict
    if predict not in _PREDICTIONS:
        reason = _REFUSALS.get(
            predict,
            f"it acts through {predict.__qualname__}, which is Python that the exporter does not know",
        )
        raise PresetError(
            f"{agent.settings.type} cannot be exported: {reason}. coachlite.load_policy can run it."
        )
    return _PREDICTIONS[predict]


def measurement_moments(agent: Agent) -> RunningMoments | None:
    """The statistics of the measurements, if the agent takes them after its observation."""
    return agent.moments if isinstance(agent, DFPAgent) else None


def memory_size(agent: Agent) -> int:
    wiring = getattr(agent, "wiring", None)
    return wiring.state_size if isinstance(wiring, Recurrent) else 0


def recurrent_prediction(agent: Any, x: tf.Tensor, memory: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """`Recurrent.act`: the prediction, and the memory after it."""
    run, model = agent.policy.run_layers, agent.policy.model
    memory = run([model.lstm], tf.concat([run([model.body], x), memory], -1))
    return _likeliest(agent, run([model.actor], memory[:, : model.lstm.units])), memory
