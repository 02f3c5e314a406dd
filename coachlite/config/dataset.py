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
    """The column with the episode's id, which is a number or text. Usually `episode` or `episode_id`."""
    step: str | None = None
    """Optional: the column with the step's number, which is used to check the order of the rows. Usually
    `step` or `transition_number`."""
    time: Names | None = None
    """Optional, in place of `step`: the column with the time, or the columns with the date and the time.
    Usually `time`, `timestamp` or `date`."""
    observation: Names | None = None
    """The observation's columns, in order. Usually `obs_0`, `obs_1`, ... or `state_feature_0`, ..."""
    next_observation: Annotated[tuple[str, ...], OneOrMany] | None = None
    """Optional: the columns of the observation after the action, in the same order as `observation`. Usually
    `next_obs_0`, ... Give `[]` to ignore such columns."""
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
    """Optional: a column for each discrete action, which says whether that action was allowed. Usually
    `action_mask_0`, `action_mask_1`, ..."""
    measurements: Names | None = None
    """Optional: the values of `info["measurements"]`, which the DFP agent predicts. Usually `measurement_0`,
    `measurement_1`, ..."""


class DatasetSettings(Settings):
    """Recorded episodes to learn from."""

    path: Annotated[str, Field(min_length=1)]
    """The path of a CSV file or of a Minari dataset's folder, or the id of a locally stored Minari
    dataset."""
    policy: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    """Read only the rows whose `policy` column has this value. Required if the file holds episodes of several
    policies, as a trace from `coachlite evaluate` may. `"*"` reads all rows. Runs stored before this key
    existed use `"*"`."""
    held_out: Annotated[Fraction, Field(lt=1)] = 0.1
    """The share of the episodes that is left out of training and used for validation."""
    actions: Annotated[Literal["discrete", "continuous"], AnyCase] | None = None
    """Whether the actions are discrete or continuous. By default, they count as discrete if they are whole
    numbers that span at most 32 values. Used only if the preset has no `env`."""
    action_low: Bounds | None = None
    """The lower bound of the actions: a single number, or a list with a number for each dimension. Defaults
    to the lowest value in the data. Used only if the preset has no `env`."""
    action_high: Bounds | None = None
    """The upper bound of the actions: a single number, or a list with a number for each dimension. Defaults
    to the highest value in the data. Used only if the preset has no `env`."""
    columns: ColumnSettings = ColumnSettings()
    """The names of a CSV file's columns."""
    decimal: Annotated[Literal["point", "comma"], AnyCase] | None = None
    """A CSV file's decimal mark. Needed only if its numbers are ambiguous, as 1,234 is."""
    ending: Annotated[Literal["terminated", "truncated"], AnyCase] | None = None
    """Whether every episode counts as `terminated` or as `truncated`, if the CSV file has no `terminated`
    column. For a file in the layout of Intel's Coach, the default is `terminated`."""
    reused_ids: bool | None = None
    """Whether an episode id that appears again later in a CSV file begins a new episode. Needed only if
    coachlite cannot tell from the file, in which case an error asks for this key."""
    check_order: bool = True
    """Refuse a CSV file whose times go backwards within its episodes."""
    check_masks: bool = True
    """Refuse a dataset that has no action masks although the environment has them. Also refuse a dataset in
    which a recorded action is forbidden by its recorded mask. If this is false, a recorded action always
    counts as allowed."""
    strict: bool = True
    """Refuse a CSV file that could be interpreted in more than one way, instead of guessing. This key also
    turns on three features: matching columns to a Dict observation by name, reading `next_obs` columns, and
    reading the masks of an action with several parts. Runs stored before this key existed have both this and
    `check_masks` off."""
    literal: bool = False
    """Read a CSV file exactly as it is written. Column names that include a unit, such as `obs_1 (m)`, are
    then not recognised, and episode ids and quotation marks are not checked for typing errors. Runs stored
    before this key existed have this on and `check_order` off."""

    @model_validator(mode="after")
    def _bounds_come_together(self) -> Self:
        if (self.action_low is None) != (self.action_high is None):
            raise ValueError("give both action_low and action_high, or neither")
        return self
