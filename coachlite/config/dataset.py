"""The `dataset` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from coachlite.config.settings import AnyCase, Fraction, Number, OneOrMany, Settings

ALL_POLICIES = "*"


Names = Annotated[tuple[str, ...], Field(min_length=1), OneOrMany]
Bounds = Annotated[tuple[Number, ...], Field(min_length=1), OneOrMany]


class ColumnSettings(Settings):
    """The names of a CSV file's columns, if they are not the usual ones."""

    episode: str | None = None
    """The episode's id, a number or text. Usually `episode` or `episode_id`."""
    step: str | None = None
    """Optional: the step's number, to check the rows' order. Usually `step` or `transition_number`."""
    time: Names | None = None
    """Optional, in place of `step`: a time, or a date and a time. Usually `time`, `timestamp` or `date`."""
    observation: Names | None = None
    """The observation's columns, in order. Usually `obs_0`, `obs_1`, ... or `state_feature_0`, ..."""
    next_observation: Annotated[tuple[str, ...], OneOrMany] | None = None
    """Optional: the observation after the action, in the same order. Usually `next_obs_0`, ...
    Give `[]` to ignore such columns."""
    action: Names | None = None
    """The action's column or columns. Usually `action`, or `action_0`, `action_1`, ..."""
    reward: str | None = None
    """The reward for the row's action. Usually `reward`."""
    terminated: str | None = None
    """Whether the row's action ended the task. Usually `terminated`."""
    truncated: str | None = None
    """Optional: whether the episode was cut off after the row's action. Usually `truncated`."""
    action_probability: str | None = None
    """Optional: the probability or density with which the action was chosen. Usually `action_probability`."""
    action_mask: Names | None = None
    """Optional: for each choice, whether it was allowed. Usually `action_mask_0`, `action_mask_1`, ..."""
    measurements: Names | None = None
    """Optional: the environment's measurements. Usually `measurement_0`, `measurement_1`, ..."""


class DatasetSettings(Settings):
    """Recorded episodes to learn from."""

    path: Annotated[str, Field(min_length=1)]
    """A CSV file, the folder of a Minari dataset, or the id of one in the local Minari folder."""
    policy: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    """Read only the rows whose column `policy` has this value. It is required for a trace of several
    policies. `"*"` ignores the column. Runs stored before this key existed use `"*"`."""
    held_out: Annotated[Fraction, Field(lt=1)] = 0.1
    """The share of the episodes that is left out of training and used to validate it."""
    actions: Annotated[Literal["discrete", "continuous"], AnyCase] | None = None
    """Without `env`: the kind of the actions. By default, whole numbers in a small range are discrete."""
    action_low: Bounds | None = None
    """Without `env`: the lowest action, or one for each dimension. By default, the lowest in the data."""
    action_high: Bounds | None = None
    """Without `env`: the highest action, or one for each dimension. By default, the highest in the data."""
    columns: ColumnSettings = ColumnSettings()
    """The names of a CSV file's columns."""
    decimal: Annotated[Literal["point", "comma"], AnyCase] | None = None
    """A CSV file's decimal mark. Needed only if its numbers are ambiguous, as 1,234 is."""
    ending: Annotated[Literal["terminated", "truncated"], AnyCase] | None = None
    """How episodes end in a CSV file with no `terminated` column. For a file in Coach's layout, the default
    is `terminated`."""
    reused_ids: bool | None = None
    """Whether an episode id that appears again later in a CSV file begins a new episode. Needed only if the
    file is ambiguous."""
    check_order: bool = True
    """Refuse a CSV file whose times go backwards within its episodes."""
    check_masks: bool = True
    """Refuse data that lacks the environment's action masks, or that holds actions which its own masks
    forbid. With false, such actions count as allowed."""
    strict: bool = True
    """Match a CSV file's columns to a Dict observation by name, read `next_obs` columns and the masks of an
    action with several parts, and refuse a file that might be misread. Runs stored before this key existed
    have both this and `check_masks` off."""
    literal: bool = False
    """Take a CSV file literally: recognise no column whose name includes a unit, and trust every id and
    quotation mark. Runs stored before this key existed have this on and `check_order` off."""

    @model_validator(mode="after")
    def _bounds_come_together(self) -> Self:
        if (self.action_low is None) != (self.action_high is None):
            raise ValueError("give both action_low and action_high, or neither")
        return self
