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
from coachlite.networks.dense import FormulaLayer, mlp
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
    """Chooses actions by calling the agent's `choose_action`. Used if acting needs a user's own code.

    Unlike a snapshot of the policy, this always uses the agent's latest weights.
    """

    def __init__(self, agent: "Agent", phase: RunPhase) -> None:
        self.agent, self.phase = agent, phase

    def choose(self, parts: Any, inputs: PolicyInput, exploration: Exploration) -> Choice:
        before, self.agent.phase = self.agent.phase, self.phase
        try:
            return self.agent.choose_action(inputs, exploration)
        finally:
            self.agent.phase = before


class Agent(AgentSpec, Evaluable):
    """A learning algorithm: its networks, its update, and how its outputs become actions.

    If a subclass's attribute has `get_state` and `set_state`, as networks and optimisers do, checkpoints save
    it under the attribute's name.
    """

    # The names of the attributes, such as networks, that a trained policy needs in order to act.
    acts_with: ClassVar[tuple[str, ...]]
    # The `Prediction` that computes the policy's output from the networks. A user's agent may leave this as
    # None, and override `predict` instead.
    prediction: Any = None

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
        """Returns whether the preset turns on `normalize_observation` or `normalize_reward`.

        These settings are in the `env` section. For an offline agent, they may also be in `agent`.
        """
        sections = self.tuning_parameters.env, self.settings if self.learns_offline else None
        return any(getattr(section, f"normalize_{what}", False) for section in sections)

    def torso_layers(self, *, for_actions: bool = False) -> list[keras.Layer]:
        """Builds new layers for `network.torso`, the part of a network that precedes the hidden layers.

        Pass `for_actions` for a network that outputs a score for each action. Such a network is not shown the
        part of the observation that is meant for a central critic.
        """
        env, observations = self.tuning_parameters.env, self.spaces.observations
        seen = without(observations, STATE) if for_actions else observations
        cut = [] if seen is observations else [FormulaLayer(first_entries, count=seen.shape[0])]
        frame_stack, each = env.filters.frame_stack if env else 1, for_actions and self.selects_items
        return cut + torso_layers(
            self.network_settings, seen, frame_stack, self.spaces.actions, scores_each_choice=each
        )

    def dense_model(self, name: str, outputs: int, *head: keras.Layer) -> keras.Model:
        """Builds the preset's torso and hidden layers, a linear layer of `outputs` units, and then `head`."""
        network, shape = self.network_settings, self.observation_shape
        return mlp(name, network, shape, outputs, *head, torso=self.torso_layers())

    def make_optimizer(self, network: Parameters, betas: tuple[float, float] = (0.9, 0.999)) -> Adam:
        """Returns an Adam optimiser for `network`, with the settings of the preset's `agent` section."""
        return Adam(
            network,
            max_gradient_norm=self.settings.max_gradient_norm,
            epsilon=self.settings.adam_epsilon,
            betas=betas,
            weight_decay=self.settings.weight_decay if isinstance(network, Network) else 0.0,
        )

    # The methods that an algorithm overrides.

    @abstractmethod
    def build(self) -> None:
        """Makes the networks and optimisers."""

    def predict(self, inputs: PolicyInput) -> Output:
        return self.prediction.predict(self, inputs)

    def choose_action(self, inputs: PolicyInput, exploration: Exploration) -> Choice:
        """Returns the actions, and a dict `action_info` of extra arrays to store with the transitions.

        Each array has a row for each copy of the environment, and becomes a column of the training batches.
        """
        is_default = getattr(self.predict, "__func__", None) is Agent.predict
        if is_default or getattr(self.prediction, "memory_size", None):
            return self.prediction.choose(self, inputs, exploration)
        actions = exploration.choose(self.predict(inputs), inputs)
        return actions, self.drawn_columns(len(actions), exploration.rng)

    def drawn_columns(self, count: int, rng: np.random.Generator) -> Columns:
        """Draws random values to store with `count` transitions, such as Bootstrapped DQN's masks.

        This is called when the agent acts, and also for transitions that are loaded from a dataset.
        """
        return {}

    def digest(self, memory: UniformReplay, rows: np.ndarray) -> None:
        """A hook that runs after new `rows` are added to the replay memory, before the next updates."""

    def extra_columns(self, memory: UniformReplay, rows: np.ndarray) -> Columns:
        """Returns extra columns for the `rows` that were sampled from replay, such as their later rewards."""
        return {}

    @property
    def sequence_steps(self) -> int:
        """The number of consecutive steps of a rollout that stay together in a minibatch."""
        return 1

    def prepare(self, rollout: Batch, now: Now) -> Batch:
        """Runs before a rollout's updates, and returns the columns to draw minibatches from.

        The columns of `rollout` and of the result are [time, environment, ...].
        """
        return rollout

    @abstractmethod
    def update(self, batch: Batch, now: Now) -> Signals:
        """Learns from one minibatch, and returns signals: named values whose means are logged.

        TensorFlow traces this method once, so it can keep state only in variables. Prioritised replay needs
        the signal `td_error`, which is each transition's absolute error.
        """

    def conclude(self, rollout: Batch, now: Now) -> Signals:
        """Runs after a rollout's last update, and returns signals to log.

        `rollout` is the result of `prepare`, with its time and environment axes flattened into one.
        """
        return {}

    # The methods that all agents share.

    def current_policy(self, phase: RunPhase = RunPhase.TEST) -> NetworkPolicy:
        """Returns a snapshot of the policy for acting in `phase`. Later updates do not change a snapshot.

        If acting needs a user's own code, the result uses the agent's latest weights instead.
        """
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
        """Returns {name: qualified name} for each of `predict` and `choose_action` that is overridden."""
        hooks = {name: getattr(self, name) for name in ("predict", "choose_action")}
        return {
            name: getattr(hook, "__qualname__", name)
            for name, hook in hooks.items()
            if getattr(hook, "__func__", None) is not getattr(Agent, name)
        }

    @cached_property
    def _needs_own_code(self) -> bool:
        """True if the policy cannot be snapshotted, so that acting must call this agent's methods.

        That is so if a user has overridden `predict` or `choose_action`. It is also so if `prediction` uses
        an attribute that is missing from `acts_with`, or whose class is not one of coachlite's.
        """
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
        """Trains the agent. It evaluates and saves a checkpoint on schedule, and again at the end."""
        return run_trainer(self, {ONLY_TEAM: self})

    def _load_policy(self, policy: dict[str, Any]) -> None:
        self.weights.load_policy(policy)

    def _policy_state(self) -> dict[str, Any]:
        return self.weights.policy_state()

    def start_from(self, run_dir: Path) -> None:
        """Loads another run's weights and observation statistics, but starts counting steps from 0."""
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
