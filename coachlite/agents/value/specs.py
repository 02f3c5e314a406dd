"""Settings, defaults and checks of settings for the agents that choose actions by their estimated values."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from coachlite.agents.spec import AgentSpec
from coachlite.config import network
from coachlite.config.agent import ReplayAgentSettings, RolloutAgentSettings
from coachlite.config.document import Problem, Sections, merge
from coachlite.config.network import ValueNetworkSettings
from coachlite.config.sections import LearnerSettings
from coachlite.config.settings import Fraction, NonNegative, Number, PositiveCount
from coachlite.environments.spaces.description import Spaces
from coachlite.policy.exploration.outputs import ActionValues, EnsembleValues, Output
from coachlite.policy.normalization import LARGEST_RETURN


class ValueSpec(AgentSpec):
    """Agents whose network gives a value for each discrete action."""

    NetworkSettings: ClassVar[type[network.NetworkSettings]] = ValueNetworkSettings
    action_kinds = ("discrete",)
    selects_items = True

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        return {"exploration": {"type": "EGreedy"}}

    @classmethod
    def output_kind(cls, spaces: Spaces) -> type[Output]:
        return ActionValues


class DQNSettings(ReplayAgentSettings):
    updates_per_target_copy: PositiveCount = 128
    """The number of updates after which the online network is copied into the target network again."""


class DQNSpec(ValueSpec):
    """Deep Q-learning from replay, with a target network."""

    Settings = DQNSettings

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        own: Sections = {
            "agent": {
                "learning_rate": 5e-4,
                "batch_size": 64,
                "train_every": 64,
                "updates_per_train": 16,
                "max_gradient_norm": 10,
            },
            "memory": {"capacity": 100_000},
            "schedule": {"heatup_steps": 1000},
        }
        if spaces.observations.framed:
            own["agent"] |= {
                "learning_rate": 1e-4,
                "batch_size": 32,
                "train_every": 16,
                "updates_per_train": 4,
            }
        return merge(super().defaults(spaces), own)

    @classmethod
    def normalized_defaults(cls, spaces: Spaces) -> Sections:
        if spaces.observations.framed:
            return {}
        return {
            "agent": {
                "learning_rate": {"from": 1e-3, "to": 0},
                "batch_size": 128,
                "updates_per_target_copy": 32,
            },
            "network": {"hidden": [128, 64], "dueling": True},
        }


class DDQNSpec(DQNSpec):
    """Double DQN: the online network picks the next action, and the target network values it."""


class C51Settings(DQNSettings):
    atoms: Annotated[PositiveCount, Field(ge=2)] = 51
    """The number of atoms: evenly spaced returns, from `v_min` to `v_max`, that each get a probability."""
    v_min: Number = -100.0
    """The lowest discounted return that is represented. Lower returns are clipped to it."""
    v_max: Number = 100.0
    """The highest return that is represented. If returns lie outside the range from `v_min` to `v_max`, the
    logged signal `edge_probability` approaches 1."""

    @model_validator(mode="after")
    def _support_has_a_width(self) -> Self:
        if self.v_min >= self.v_max:
            raise ValueError(f"v_min is {self.v_min:g}, which must be below v_max, {self.v_max:g}")
        return self


class C51Spec(DQNSpec):
    """Categorical DQN: learns the probability of each of a fixed set of returns."""

    Settings = C51Settings
    weights_depend_on = ("atoms", "v_min", "v_max")

    @classmethod
    def normalized_defaults(cls, spaces: Spaces) -> Sections:
        support = {"v_min": -LARGEST_RETURN, "v_max": LARGEST_RETURN}
        return merge(super().normalized_defaults(spaces), {"agent": support})


class QRDQNSettings(DQNSettings):
    quantiles: PositiveCount = 32
    """The number of quantiles for each action. The time to compute the loss grows with the square of this
    number. The paper uses 200."""


class QRDQNSpec(DQNSpec):
    """Quantile regression DQN: learns the distribution of returns, whatever their range."""

    Settings = QRDQNSettings
    weights_depend_on = ("quantiles",)


class RainbowSpec(C51Spec):
    """C51 with double Q-learning, prioritised replay, three-step returns, and a dueling, noisy network."""

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        own = {
            "agent": {"n_step": 3},
            "network": {"hidden": [128, 128], "dueling": True, "noisy": True},
            "exploration": {"type": "Greedy"},
            "memory": {"type": "Prioritized", "priority_exponent": 0.5},
        }
        return merge(super().defaults(spaces), own)

    @classmethod
    def conflicts(cls, learner: LearnerSettings) -> Iterator[Problem]:
        yield from super().conflicts(learner)
        if not learner.network.noisy and learner.exploration.type == "Greedy":
            yield Problem.at(
                "network.noisy",
                "Rainbow explores by its noisy layers alone; without them, set exploration.type to EGreedy",
            )


class PALSettings(DQNSettings):
    gap_weight: Annotated[NonNegative, Field(lt=1)] = 0.9
    """An action's target is lowered by this fraction of the gap between its value and the best action's value
    (the paper's alpha). 0 gives DQN."""


class PALSpec(DQNSpec):
    """Persistent advantage learning: DQN that widens the gap between the best action and the others."""

    Settings = PALSettings


class MMCSettings(DQNSettings):
    monte_carlo_weight: Fraction = 0.1
    """The weight of the episode's actual remaining return in the target. 0 gives Double DQN."""


class MMCSpec(DDQNSpec):
    """Mixed Monte Carlo: Double DQN with the episode's actual return mixed into its target."""

    Settings = MMCSettings
    learns_from_real_returns = True


class BootstrappedDQNSettings(DQNSettings):
    heads: PositiveCount = 10
    """The number of value heads on the shared hidden layers."""
    mask_probability: Annotated[Fraction, Field(gt=0)] = 0.5
    """The probability that a given head learns from a given transition. The heads that learn from a
    transition are chosen once, when it is stored."""
    prior_scale: NonNegative = 0.0
    """The scale of a fixed random network whose outputs are added to each head's values. For an observation
    of norm 1, the size of those outputs is about `prior_scale`. 0 adds no such network."""


class BootstrappedDQNSpec(DQNSpec):
    """Bootstrapped DQN: explores with an ensemble of heads, which disagree in unfamiliar states."""

    Settings = BootstrappedDQNSettings
    weights_depend_on = ("heads", "prior_scale")

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        return super().defaults(spaces) | {"exploration": {"type": "Bootstrapped"}}

    @classmethod
    def output_kind(cls, spaces: Spaces) -> type[Output]:
        return EnsembleValues


class RolloutValueSpec(ValueSpec):
    """Value agents that learn from their latest rollout, and keep no replay."""

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        own = {"agent": {"max_gradient_norm": 10}, "network": {"hidden": [128, 128]}}
        return merge(super().defaults(spaces), own)


class NStepQSettings(RolloutAgentSettings):
    uses_next_action_mask: ClassVar[bool] = True

    updates_per_target_copy: PositiveCount = 50
    """The number of updates after which the online network is copied into the target network again."""


class NStepQSpec(RolloutValueSpec):
    """N-step Q-learning from short rollouts, with a target network and no replay."""

    Settings = NStepQSettings

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        own = {"agent": {"learning_rate": 1e-3, "rollout_steps_per_env": 5}}
        return merge(super().defaults(spaces), own)


class PQNSettings(RolloutAgentSettings):
    uses_next_action_mask: ClassVar[bool] = True

    q_lambda: Fraction = 0.65
    """The lambda of Q(lambda). 0 gives one-step targets. 1 sums the rewards up to the end of the episode or
    the rollout."""


class PQNSpec(RolloutValueSpec):
    """Parallelised Q-learning: layer normalisation and Q(lambda) in place of replay and a target network."""

    Settings = PQNSettings

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        own = {
            "agent": {"rollout_steps_per_env": 128, "epochs": 4, "batch_size": 32},
            "network": {"layer_norm": True, "torso_layer_norm": True},
        }
        return merge(super().defaults(spaces), own)


class NECSettings(ReplayAgentSettings):
    entries_per_action: PositiveCount = 2000
    """The capacity of each action's dictionary, which maps embeddings of past observations to their returns.
    Every lookup searches all the entries. The paper uses 500,000."""
    key_size: PositiveCount = 16
    """The length of an observation's embedding."""
    neighbors: PositiveCount = 50
    """The number of nearest entries whose values a lookup averages (the paper's p)."""
    write_rate: Fraction = 0.1
    """When an observation is already in the dictionary, its stored value moves towards the new return by this
    fraction (the paper's alpha)."""


class NECSpec(ValueSpec):
    """Neural episodic control: values an action by the returns that it had in the most similar states."""

    Settings = NECSettings
    NetworkSettings = network.NetworkSettings
    learns_from_real_returns = True
    selects_items = False  # NEC needs a fixed list of actions, since each action has a dictionary

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        own = {
            "agent": {
                "learning_rate": 3e-4,
                "n_step": 50,
                "batch_size": 32,
                "train_every": 64,
                "updates_per_train": 2,
                "max_gradient_norm": 10,
            },
            "network": {"hidden": [64]},
            "memory": {"capacity": 20_000},
            "schedule": {"heatup_steps": 1000},
        }
        return merge(super().defaults(spaces), own)

    @classmethod
    def conflicts(cls, learner: LearnerSettings) -> Iterator[Problem]:
        yield from super().conflicts(learner)
        if learner.agent.batch_transform:
            yield Problem.at(
                "agent.batch_transform",
                "NEC fills its dictionaries without this transform, so it must be null",
            )


class DFPSettings(ReplayAgentSettings):
    discount: Fraction = 0.99
    """Used only to scale rewards and bonuses. DFP weighs the future by `offset_weights`."""
    offsets: Annotated[tuple[PositiveCount, ...], Field(min_length=1)] = (1, 2, 4, 8, 16, 32)
    """The numbers of steps ahead for which measurements are predicted, in increasing order."""
    offset_weights: tuple[NonNegative, ...] | None = None
    """The weight of each offset in choosing actions. By default the weights are equal. The paper uses
    [0, 0, 0, 0.5, 0.5, 1]."""
    goal: tuple[Number, ...] | None = None
    """The weight of each measurement in choosing actions. Each weight defaults to 1. To keep a measurement
    low, give it a negative weight."""

    @model_validator(mode="after")
    def _offsets_make_sense(self) -> Self:
        if list(self.offsets) != sorted(set(self.offsets)):
            raise ValueError(f"offsets must rise, but they are {list(self.offsets)}")
        weights = self.offset_weights
        if weights is not None and (len(weights) != len(self.offsets) or not any(weights)):
            raise ValueError(
                f"offset_weights needs {len(self.offsets)} numbers, one for each offset, not all 0"
            )
        return self


class DFPSpec(ValueSpec):
    """Direct future prediction: takes the action whose predicted measurements or rewards best suit a goal."""

    Settings = DFPSettings
    NetworkSettings = network.NetworkSettings
    weights_depend_on = ("offsets",)
    learns_from_real_returns = True
    predicts_returns = False

    @classmethod
    def defaults(cls, spaces: Spaces) -> Sections:
        own = {
            "agent": {"learning_rate": 1e-3, "batch_size": 64, "train_every": 64, "updates_per_train": 16},
            "network": {"hidden": [128, 64]},
            # The paper keeps the replay memory small, since old transitions show the futures of old policies.
            "memory": {"capacity": 20_000},
            "schedule": {"heatup_steps": 1000},
        }
        return merge(super().defaults(spaces), own)

    @classmethod
    def conflicts(cls, learner: LearnerSettings) -> Iterator[Problem]:
        yield from super().conflicts(learner)
        settings, measured = learner.agent, learner.spaces.measurements_size
        if settings.goal is not None and len(settings.goal) != (measured or 1):
            wanted = (
                f"{measured} numbers, one for each measurement" if measured else "one number, for the reward"
            )
            yield Problem.at("agent.goal", f"this environment needs {wanted}")
        if settings.n_step > 1:
            yield Problem.at("agent.n_step", "DFP looks ahead by agent.offsets, so this must be 1")
        if not learner.network.hidden:
            yield Problem.at(
                "network.hidden", "DFP's two streams each need a hidden layer, so list at least one"
            )
        if settings.batch_transform:
            yield Problem.at(
                "agent.batch_transform",
                "DFP's targets come from later steps, which this cannot change, so it must be null",
            )
        if measured and getattr(learner.exploration, "distillation", None):
            yield Problem.at(
                "exploration.distillation",
                "DFP learns this environment's measurements and no reward, so a bonus would do nothing",
            )
