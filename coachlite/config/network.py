"""The `network` section. Each family of agents has its own settings class for it."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from coachlite.config.settings import AnyCase, NonNegative, PositiveCount, Settings
from coachlite.errors import suggest

# For these torsos, TensorFlow is started with its oneDNN library enabled.
LARGE_CNNS = "nature", "impala"
ITEM_HIDDEN = 32, 32  # the default of `item_hidden`
# A layer with fewer inputs or outputs than this stays in float32, since converting it to bfloat16 would cost
# more time than it saves.
LEAST_WIDTH_TO_REDUCE = 128


def _torso(value: str) -> str:
    known = ["auto", "dense", "set", "small", "board", "nature", "impala"]
    if ":" not in value and value.lower() not in known:
        raise ValueError(f"expected {', '.join(known)} or module:name, not {value!r}{suggest(value, known)}")
    return value if ":" in value else value.lower()


class NetworkSettings(Settings):
    """The shape of each of the agent's networks."""

    torso: Annotated[str, AfterValidator(_torso)] = "auto"
    """The layers that come before the hidden layers. `dense` adds none, and `set` encodes a `Sequence`. The
    CNNs are `small` (for grids), `board` (for board games), `nature` and `impala`. Give `module:name` to use
    your own Keras layer. `auto` chooses `nature` for images of at least 36 by 36, `small` for MinAtar, `set`
    for a `Sequence`, and otherwise `dense`."""
    item_hidden: Annotated[tuple[PositiveCount, ...], Field(min_length=1)] = ITEM_HIDDEN
    """The widths of the layers that encode each item of a set (a `Sequence` in the observation). The encoded
    items are then pooled."""
    hidden: tuple[PositiveCount, ...] = (256, 256)
    """The widths of the hidden layers."""
    activation: Annotated[Literal["relu", "tanh", "elu", "silu"], AnyCase] = "relu"
    """The activation function of the hidden layers."""
    layer_norm: bool = False
    """Apply layer normalisation to each hidden layer, before its activation."""
    torso_layer_norm: bool = False
    """Apply layer normalisation to the channels of each convolution in a built-in CNN, except in residual
    blocks."""


class ActorCriticNetworkSettings(NetworkSettings):
    """The shape of the actor and of each critic."""

    critic_hidden: tuple[PositiveCount, ...] | None = None
    """The widths of the critics' hidden layers. Defaults to `hidden`."""


class ValueNetworkSettings(NetworkSettings):
    """The shape of the Q-network."""

    dueling: bool = False
    """Learn the state's value and the actions' advantages separately, each with its own last hidden layer."""
    noisy: bool = False
    """Explore by learned noise on the weights, usually with `Greedy` exploration. Evaluation has no noise."""

    @model_validator(mode="after")
    def _dueling_has_a_layer_to_split(self) -> Self:
        if self.dueling and not self.hidden:
            raise ValueError("dueling splits the last hidden layer in two, so hidden must list at least one")
        return self


class CriticNetworkSettings(ActorCriticNetworkSettings):
    """The shape of the actor and of each critic."""

    critic_layer_norm: bool = False
    """Apply `layer_norm` to the critics only."""
    critic_dropout: Annotated[NonNegative, Field(lt=1)] = 0.0
    """The dropout rate in the critics' hidden layers. DroQ uses about 0.01."""


class SquashingNetworkSettings(CriticNetworkSettings):
    """The shape of the actor and of each critic."""

    squash_mean: bool = True
    """Apply tanh to the actor's output to get the mean action. If this is false, the output is used as the
    mean action directly, as in the `BC` agent."""


class RecurrentNetworkSettings(ActorCriticNetworkSettings):
    """The shape of the actor and the critic. If there is a torso or an LSTM, the actor and the critic share
    all layers except their output layers."""

    recurrent: bool = False
    """Put an LSTM after the hidden layers, so that the policy remembers its episode."""
    recurrent_size: PositiveCount = 64
    """The number of units in the LSTM."""
    sequence_steps: PositiveCount = 16
    """The number of steps through which gradients are backpropagated in the LSTM. The LSTM's state is still
    carried through the whole episode."""
