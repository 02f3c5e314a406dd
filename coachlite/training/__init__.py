"""The trainer: its loop, its data sources, evaluation and callbacks."""
