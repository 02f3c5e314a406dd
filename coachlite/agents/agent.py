"""The base class of every agent."""

import logging
from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Literal

import keras
import numpy as np

from coachlite.agents.spec import AgentSpec
from coachlite.config.registry import is_bundled
from coachlite.config.sections import TuningParameters
from coachlite.environments.spaces.description import PolicyInput
from coachlite.environments.spaces.game import STATE, without
from coachlite.environments.spaces.observations import scaled
from coachlite.environments.wrapper import EnvironmentWrapper, RunPhase
from coachlite.errors import PresetError
from coachlite.evaluation.evaluable import BasePlayer
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Adam, Signals
from coachlite.memories.minibatches import Columns
from coachlite.memories.replay import UniformReplay
from coachlite.networks.backend import keras_defaults, start_tensorflow
from coachlite.networks.layers import FormulaLayer
from coachlite.networks.network import Network, OtherNetworksError, Parameters
from coachlite.networks.sets import has_set_encoder
from coachlite.networks.torsos import torso_layers
from coachlite.policy.exploration.outputs import Output
from coachlite.policy.exploration.policies import Exploration
from coachlite.policy.formulas import first_entries
from coachlite.policy.normalization import observation_moments
from coachlite.policy.policy import Choice, Policy, PolicySettings
from coachlite.runs.checkpoints import ONLY_TEAM, Checkpoints
from coachlite.runs.results import Summary
from coachlite.system.seeds import derive_seed, globals_seeded
from coachlite.training.fine_tuning import WHAT_FITS, OfflinePolicy
from coachlite.training.lifecycle import run_trainer
from coachlite.training.weights import Weights

log = logging.getLogger(__name__)


class HookPolicy(Policy):
    """Acts through the agent's own methods, and so with its newest weights."""

    def __init__(self, agent: "Agent", phase: RunPhase) -> None:
        super().__init__(agent.spaces, PolicySettings.of_agent(agent))
        self.agent, self.phase = agent, phase

    def choose(self, inputs: PolicyInput, exploration: Exploration) -> Choice:
        before, self.agent.phase = self.agent.phase, self.phase
        try:
            return self.agent.act(inputs, exploration)
        finally:
            self.agent.phase = before


class Agent(AgentSpec, BasePlayer):
    """An algorithm: its networks, its update, and how its outputs become actions.

    Each attribute that a subclass adds and that has `get_state` and `set_state`, as networks and
    optimisers do, is saved with the run under the attribute's name.
    """

    acts_with: ClassVar[tuple[str, ...]]  # the attributes that a trained policy needs

    def __init__(self, env: EnvironmentWrapper | None, tuning_parameters: TuningParameters) -> None:
        super().__init__(env, tuning_parameters)
        self.settings: Any = tuning_parameters.agent
        self.network_settings: Any = tuning_parameters.network
        self.threads = start_tensorflow(tuning_parameters)
        sparse = getattr(tuning_parameters.env, "sparse_observation", False)
        self.normalizer = (
            observation_moments(tuning_parameters.normalization, self.spaces.observations, sparse=sparse)
            if self.normalizes("observation")
            else None
        )
        # A user's agent may count on `observation_shape` and `actions.size`.
        self.skips_padding = is_bundled(type(self)) and bool(self.spaces.observations.sets)
        self.weights = Weights(self)
        with globals_seeded(derive_seed(tuning_parameters.seed, "weights")), keras_defaults():
            self.build()
        self.weights.require_all_saved()
        if self.spaces.observations.sets and not is_bundled(type(self)):
            self._warn_if_sets_are_flat()

    def _warn_if_sets_are_flat(self) -> None:
        networks = [each for each in self.weights.networks().values() if isinstance(each, Network)]
        if not any(has_set_encoder(network.model) for network in networks):
            log.warning(
                "%s builds its own model, which gets a set as env.max_items padded slots. So it depends on "
                "the items' order, and takes no larger set. Build on the preset's network instead.",
                type(self).__name__,
            )

    @property
    def observation_shape(self) -> tuple[int, ...]:
        return self.spaces.observations.shape

    def normalizes(self, what: Literal["observation", "reward"]) -> bool:
        """Since there may be no `env`, an offline agent's own section can ask for it too."""
        sections = self.tuning_parameters.env, self.settings if self.learns_offline else None
        return any(getattr(section, f"normalize_{what}", False) for section in sections)

    def torso_layers(self, *, for_actions: bool = False) -> list[keras.Layer]:
        """The layers that `network.torso` puts before the hidden ones, with weights of their own.

        `for_actions` is for a network with outputs for each action. Those may be the items of a set, and
        it never sees what the observation holds for a central critic.
        """
        env = self.tuning_parameters.env
        frame_stack = env.filters.frame_stack if env else 1
        network, observations = self.network_settings, self.spaces.observations
        seen, actions = without(observations, STATE) if for_actions else observations, self.spaces.actions
        cut = [] if seen is observations else [FormulaLayer(first_entries, count=seen.shape[0])]
        return cut + torso_layers(
            network.torso,
            seen,
            frame_stack,
            layer_norm=network.torso_layer_norm,
            item_hidden=network.item_hidden,
            selects=actions.selects if for_actions else None,
            choices=actions.size if actions.kind == "discrete" else None,
            for_actions=for_actions and self.selects_items,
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

    @abstractmethod
    def predict(self, inputs: PolicyInput) -> Output: ...

    def choose_action(
        self, inputs: PolicyInput, exploration: Exploration
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """The actions, and `action_info`: arrays with a row for each environment, stored as batch columns."""
        return exploration.choose(self.predict(inputs), inputs), {}

    def drawn_columns(self, count: int, rng: np.random.Generator) -> Columns:
        """What of `action_info` is pure chance, so that a dataset's transitions can be given it too."""
        return {}

    def digest(self, memory: UniformReplay, rows: np.ndarray) -> None:
        """After these rows were added to replay, at the end of a collection period and before its updates."""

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

    def current_policy(self, phase: RunPhase = RunPhase.TEST) -> Policy:
        """The policy as it is now, for acting in `phase`. Ask again after the agent has learned."""
        return HookPolicy(self, phase)

    def current_policies(self) -> dict[str, Policy]:
        return {ONLY_TEAM: self.current_policy()}

    def choose(self, inputs: PolicyInput, exploration: Exploration) -> Choice:
        return self.act(inputs, exploration)

    def act(self, inputs: PolicyInput, exploration: Exploration) -> tuple[np.ndarray, dict[str, Any]]:
        if self.skips_padding:
            inputs = self.spaces.trimmed(inputs)
        if (observation := self.standardized(inputs.observation)) is not inputs.observation:
            inputs = inputs._replace(observation=observation)
        return self.choose_action(inputs, exploration)

    def standardized(self, encoded: np.ndarray) -> np.ndarray:
        """Observations as the networks take them."""
        return self.normalizer.standardize(scaled(encoded)) if self.normalizer else scaled(encoded)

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
