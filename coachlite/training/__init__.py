"""The trainer: its loop, actor, learners, evaluations and callbacks."""
