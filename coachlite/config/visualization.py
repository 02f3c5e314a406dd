"""The `visualization` section."""

import re
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BeforeValidator, TypeAdapter, ValidationError, field_validator

from coachlite.config.settings import AnyCase, Count, OneOrMany, Settings


class MLflowSettings(Settings):
    """Where MLflow keeps the run."""

    tracking_uri: str | None = None
    """A server or a database. By default `MLFLOW_TRACKING_URI`, or `mlflow.db` where the run began."""
    experiment: str | None = None
    """By default `MLFLOW_EXPERIMENT_NAME`, or `coachlite`."""

    @field_validator("tracking_uri")
    @classmethod
    def _holds_no_secret(cls, uri: str | None) -> str | None:
        if uri and (urlsplit(uri).query or (urlsplit(uri).netloc and "@" in uri)):
            raise ValueError(
                "a login or a query may be secret, and the run would store it in preset.yaml. "
                "Give this address in the environment variable MLFLOW_TRACKING_URI instead"
            )
        return uri


class WandbSettings(Settings):
    """Where Weights & Biases keeps the run."""

    project: str | None = None
    """By default `WANDB_PROJECT`, or `coachlite`."""
    entity: str | None = None
    """The team. By default `WANDB_ENTITY`, or your own."""
    mode: Annotated[Literal["online", "offline"], AnyCase] | None = None
    """`offline` writes to `./wandb`, for `wandb sync`. By default `WANDB_MODE`, or `online`."""


def _on_or_off(value: Any) -> Any:
    if value is None or isinstance(value, dict | Settings):
        return value
    try:
        return {} if TypeAdapter(bool).validate_python(value) else None
    except ValidationError:
        raise ValueError("expected true, false, or keys and values") from None


def _switched(model: Any) -> BeforeValidator:
    return BeforeValidator(_on_or_off, json_schema_input_type=model | bool | None)


class VisualizationSettings(Settings):
    """Watching a run. None of this changes what it learns."""

    render: bool = False
    """Show the environment in a window, at its own frame rate. Closing the window lets training go on at full
    speed."""
    record_video_every: Count = 0
    """Record a video of every nth episode of the first training copy; 0 for none."""
    video_path: str = "videos"
    """The folder for those videos, relative to the run folder."""
    tensorboard: bool = False
    """Also write the returns and signals for TensorBoard, in the run folder's `tensorboard/`."""
    mlflow: Annotated[MLflowSettings | None, _switched(MLflowSettings)] = None
    """[Track the run](results.md#other-trackers) in MLflow. Give `true`, or any of the keys below."""
    wandb: Annotated[WandbSettings | None, _switched(WandbSettings)] = None
    """Track the run in Weights & Biases, with the API key from `wandb login` or `WANDB_API_KEY`. Give `true`,
    or any of the keys below."""
    disclose: Annotated[tuple[str, ...], OneOrMany] = ()
    """Dotted keys, such as `env.kwargs.city`, whose text may go to trackers, exports and saved dashboards.
    Otherwise, text in any `kwargs`, addresses and absolute paths are
    [withheld](results.md#what-is-shared)."""

    @field_validator("disclose")
    @classmethod
    def _are_dotted_keys(cls, keys: tuple[str, ...]) -> tuple[str, ...]:
        for key in keys:
            if not re.fullmatch(r"[^.*]+(\.[^.*]+)*", key):
                raise ValueError(f"expected dotted keys, such as env.kwargs.city or env.kwargs, not {key!r}")
        return keys
