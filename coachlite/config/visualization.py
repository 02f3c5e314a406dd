"""The `visualization` section."""

from coachlite.config.settings import Count, Settings


class VisualizationSettings(Settings):
    """Watching a run. None of this changes what it learns."""

    render: bool = False
    """Show the environment in a window, at its own pace. Once the window is closed, training speeds up."""
    record_video_every: Count = 0
    """Episodes of the first training environment between videos; 0 for none."""
    video_path: str = "videos"
    """The folder for those videos, relative to the run folder."""
    tensorboard: bool = False
    """Also write the returns and signals for TensorBoard, in the run folder's `tensorboard/`."""
