"""The `network` section. Each family of agents has its own variant."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from coachlite.config.settings import AnyCase, NonNegative, PositiveCount, Settings
from coachlite.errors import suggest

LARGE_CNNS = "nature", "impala"  # the torsos for which TensorFlow is started with oneDNN
ITEM_HIDDEN = 32, 32  # the default of `item_hidden`
LEAST_WIDTH_TO_REDUCE = 128  # in narrower layers, converting to bfloat16 costs more time than it saves


def _torso(value: str) -> str:
    known = ["auto", "dense", "set", "small", "board", "nature", "impala"]
    if ":" not in value and value.lower() not in known:
        raise ValueError(f"expected {', '.join(known)} or module:name, not {value!r}{suggest(value, known)}")
    return value if ":" in value else value.lower()


class NetworkSettings(Settings):
    """The shape of each of the agent's networks."""

    torso: Annotated[str, AfterValidator(_torso)] = "auto"
    """The layers before the hidden ones: `dense` (none), `set`, the CNNs `small` (for grids), `board` (for
    board games), `nature` and `impala`, or `module:name` for your own Keras layer. `auto` is `nature` for
    images of at least 36 by 36, `small` for MinAtar, `set` for a `Sequence`, and otherwise `dense`."""
    item_hidden: Annotated[tuple[PositiveCount, ...], Field(min_length=1)] = ITEM_HIDDEN
    """The widths of the layers that each item of a set goes through before they are pooled."""
    hidden: tuple[PositiveCount, ...] = (256, 256)
    """The widths of the hidden layers."""
    activation: Annotated[Literal["relu", "tanh", "elu", "silu"], AnyCase] = "relu"
    """The function after each hidden layer."""
    layer_norm: bool = False
    """Apply layer normalisation to each hidden layer, before its activation."""
    torso_layer_norm: bool = False
    """Apply layer normalisation to the channels of each convolution in a bundled CNN, except in residual
    blocks."""


class ActorCriticNetworkSettings(NetworkSettings):
    """The shape of the actor and of each critic."""

    critic_hidden: tuple[PositiveCount, ...] | None = None
    """The critics' widths, if not those of `hidden`."""


class ValueNetworkSettings(NetworkSettings):
    """The shape of the network that values the actions."""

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
    """The share of the critics' hidden units that each pass drops. DroQ uses about 0.01."""


class SquashingNetworkSettings(CriticNetworkSettings):
    """The shape of the actor and of each critic."""

    squash_mean: bool = True
    """Pass the actor's last layer through tanh. With false, that layer gives the action directly, as in
    `BC`."""


class RecurrentNetworkSettings(ActorCriticNetworkSettings):
    """The shape of the actor and the critic. With a torso or an LSTM, they share all but their last
    layers."""

    recurrent: bool = False
    """Put an LSTM after the hidden layers, so that the policy remembers its episode."""
    recurrent_size: PositiveCount = 64
    """The LSTM's units."""
    sequence_steps: PositiveCount = 16
    """Steps through which the LSTM's gradient flows back. The memory itself lasts the whole episode."""
