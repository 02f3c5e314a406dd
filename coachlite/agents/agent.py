"""The base class of every agent."""

from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import keras
import numpy as np

from coachlite.agents.spec import AgentSpec
from coachlite.config.registry import is_bundled
from coachlite.config.sections import TuningParameters
from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.spaces.game import STATE, without
from coachlite.environments.wrapper import EnvironmentWrapper, RunPhase
from coachlite.errors import PresetError
from coachlite.evaluation.evaluable import Evaluable
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Adam, Signals
from coachlite.memories.minibatches import Columns
from coachlite.memories.replay import UniformReplay
from coachlite.networks.backend import keras_defaults, start_tensorflow
from coachlite.networks.dense import FormulaLayer
from coachlite.networks.network import Network, OtherNetworksError, Parameters
from coachlite.networks.sets import warn_if_sets_are_flat
from coachlite.networks.torsos import torso_layers
from coachlite.policy.exploration.outputs import ActionValues, Output
from coachlite.policy.exploration.policies import Exploration
from coachlite.policy.formulas import first_entries
from coachlite.policy.network import NetworkPolicy
from coachlite.policy.normalization import network_input
from coachlite.policy.policy import Choice, Policy, PolicySettings
from coachlite.policy.predictions import Prediction
from coachlite.policy.set_formulas import observation_moments
from coachlite.runs.checkpoints import ONLY_TEAM, Checkpoints
from coachlite.runs.results import Summary
from coachlite.system.seeds import derive_seed, globals_seeded
from coachlite.training.fine_tuning import WHAT_FITS, OfflinePolicy
from coachlite.training.lifecycle import run_trainer
from coachlite.training.weights import Weights


class ThroughHooks(Prediction):
    """For an agent that acts through a user's code. Such a policy always has the agent's newest weights."""

    def __init__(self, agent: "Agent", phase: RunPhase) -> None:
        self.agent, self.phase = agent, phase

    def choose(self, parts: Any, inputs: PolicyInput, exploration: Exploration) -> Choice:
        before, self.agent.phase = self.agent.phase, self.phase
        try:
            return self.agent.choose_action(inputs, exploration)
        finally:
            self.agent.phase = before


class Agent(AgentSpec, Evaluable):
    """An algorithm: its networks, its update, and how its outputs become actions.

    Each attribute that a subclass adds and that has `get_state` and `set_state`, as networks and
    optimisers do, is saved with the run under the attribute's name.
    """

    acts_with: ClassVar[tuple[str, ...]]  # the attributes that a trained policy needs
    prediction: Any = None  # a `Prediction`, unless a user's agent defines `predict` in its place

    def __init__(self, env: EnvironmentWrapper | None, tuning_parameters: TuningParameters) -> None:
        super().__init__(env, tuning_parameters)
        self.settings: Any = tuning_parameters.agent
        self.network_settings: Any = tuning_parameters.network
        self.threads = start_tensorflow(
            tuning_parameters.command, tuning_parameters.compute, tuning_parameters.learner
        )
        sparse = getattr(tuning_parameters.env, "sparse_observation", False)
        self.normalizer = (
            observation_moments(tuning_parameters.normalization, self.spaces.observations, sparse=sparse)
            if self.normalizes("observation")
            else None
        )
        self.policy_settings = PolicySettings(
            tuning_parameters.seed,
            has_values=issubclass(self.output_kind(self.spaces), ActionValues),
            fixed_width=not is_bundled(type(self)),
        ).with_env(tuning_parameters.env, self.spaces, has_imports=bool(tuning_parameters.imports))
        self.weights = Weights(self)
        with globals_seeded(derive_seed(tuning_parameters.seed, "weights")), keras_defaults():
            self.build()
        self.weights.require_all_saved()
        if not (self.prediction or self.own_hooks()):
            raise PresetError(
                f"{type(self).__name__} cannot act: it must define `predict` or `choose_action`."
            )
        if self.policy_settings.fixed_width:
            models = [each.model for each in self.weights.networks().values() if isinstance(each, Network)]
            warn_if_sets_are_flat(type(self).__name__, self.spaces.observations, models)

    @property
    def observation_shape(self) -> tuple[int, ...]:
        return self.spaces.observations.shape

    def normalizes(self, what: Literal["observation", "reward"]) -> bool:
        """An offline agent may have no `env`, so its own section can ask for this too."""
        sections = self.tuning_parameters.env, self.settings if self.learns_offline else None
        return any(getattr(section, f"normalize_{what}", False) for section in sections)

    def torso_layers(self, *, for_actions: bool = False) -> list[keras.Layer]:
        """The layers that `network.torso` puts before the hidden ones, with weights of their own.

        `for_actions` is for a network with outputs for each action. It does not see the part of the
        observation that is meant for a central critic.
        """
        env, observations = self.tuning_parameters.env, self.spaces.observations
        seen = without(observations, STATE) if for_actions else observations
        cut = [] if seen is observations else [FormulaLayer(first_entries, count=seen.shape[0])]
        frame_stack, each = env.filters.frame_stack if env else 1, for_actions and self.selects_items
        return cut + torso_layers(
            self.network_settings, seen, frame_stack, self.spaces.actions, scores_each_choice=each
        )

    def make_optimizer(self, network: Parameters, betas: tuple[float, float] = (0.9, 0.999)) -> Adam:
        """Adam, as the preset's `agent` section sets it."""
        return Adam(
            network,
            max_gradient_norm=self.settings.max_gradient_norm,
            epsilon=self.settings.adam_epsilon,
            betas=betas,
            weight_decay=self.settings.weight_decay if isinstance(network, Network) else 0.0,
        )

    # What an algorithm defines.

    @abstractmethod
    def build(self) -> None:
        """Makes the networks and optimisers."""

    def predict(self, inputs: PolicyInput) -> Output:
        return self.prediction.predict(self, inputs)

    def choose_action(self, inputs: PolicyInput, exploration: Exploration) -> Choice:
        """The actions, and `action_info`: arrays with a row for each environment, stored as batch columns."""
        if type(self).predict is Agent.predict or getattr(self.prediction, "memory_size", None):
            return self.prediction.choose(self, inputs, exploration)
        actions = exploration.choose(self.predict(inputs), inputs)
        return actions, self.drawn_columns(len(actions), exploration.rng)

    def drawn_columns(self, count: int, rng: np.random.Generator) -> Columns:
        """The columns of `action_info` that are purely random. A dataset's transitions get them too."""
        return {}

    def digest(self, memory: UniformReplay, rows: np.ndarray) -> None:
        """Called with the rows that a collection period has added to replay, before its updates."""

    def extra_columns(self, memory: UniformReplay, rows: np.ndarray) -> Columns:
        """Further columns for the transitions that were sampled from replay, such as their later rewards."""
        return {}

    @property
    def sequence_steps(self) -> int:
        """Consecutive steps that a rollout's minibatches keep together."""
        return 1

    def prepare(self, rollout: Batch, now: Now) -> Batch:
        """From a rollout's columns of [time, environment, ...] to those that its minibatches need."""
        return rollout

    @abstractmethod
    def update(self, batch: Batch, now: Now) -> Signals:
        """One minibatch of learning. It is traced once, so it can keep state only in variables.

        Each signal's mean is logged. Prioritised replay needs `td_error`: each transition's absolute error.
        """

    def conclude(self, rollout: Batch, now: Now) -> Signals:
        """After a rollout's last update. `rollout` is what `prepare` gave, flattened."""
        return {}

    # What every agent does.

    def current_policy(self, phase: RunPhase = RunPhase.TEST) -> NetworkPolicy:
        """A snapshot for acting in `phase`. Ask again after the agent has learned."""
        spaces, settings, normalizer = self.spaces, self.policy_settings, self.normalizer
        if self._needs_own_code:
            return NetworkPolicy(spaces, settings, ThroughHooks(self, phase), {}, normalizer)
        parts = {name: (part := getattr(self, name)) and part.snapshot() for name in self.prediction.uses}
        return NetworkPolicy(
            spaces, settings, self.prediction, parts, normalizer and normalizer.snapshot(), phase
        )

    def current_policies(self) -> dict[str, Policy]:
        return {ONLY_TEAM: self.current_policy()}

    def own_hooks(self) -> dict[str, str]:
        """The acting hooks that a user has overridden, each with its qualified name."""
        hooks = {name: getattr(self, name) for name in ("predict", "choose_action")}
        return {
            name: getattr(hook, "__qualname__", name)
            for name, hook in hooks.items()
            if getattr(hook, "__func__", None) is not getattr(Agent, name)
        }

    @cached_property
    def _needs_own_code(self) -> bool:
        """True if a user has overridden a hook, or replaced a network with a class of their own."""
        if self.own_hooks():
            return True
        parts = {name: part for name in self.prediction.uses if (part := getattr(self, name)) is not None}
        return not all(name in self.acts_with and is_bundled(type(part)) for name, part in parts.items())

    def standardized(self, encoded: np.ndarray) -> np.ndarray:
        return network_input(encoded, self.normalizer)

    def update_normalizer(self, observations: np.ndarray) -> None:
        assert self.normalizer
        self.normalizer.update(observations)

    def improve(self) -> Summary:
        """Heats up, then acts and learns in turn, evaluating and saving on schedule and at the end."""
        return run_trainer(self, {ONLY_TEAM: self})

    def _load_policy(self, policy: dict[str, Any]) -> None:
        self.weights.load_policy(policy)

    def _policy_state(self) -> dict[str, Any]:
        return self.weights.policy_state()

    def start_from(self, run_dir: Path) -> None:
        """Takes another run's weights and observation statistics, and nothing of its progress."""
        policy, training = Checkpoints(run_dir).load_weights(self.tuning_parameters.team)
        if offline_policy := OfflinePolicy.for_agent(self.settings.type, policy, training):
            offline_policy.give_to(self)
        else:
            try:
                self.weights.load_networks(policy, training)
            except OtherNetworksError as error:
                raise PresetError(
                    f"{self.settings.type} cannot start from {run_dir}. {error}\n{WHAT_FITS}"
                ) from None
        self.step = 0
