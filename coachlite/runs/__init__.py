"""The run folder: metrics, checkpoints and progress."""
