"""Logging runs to MLflow and Weights & Biases, through a callback and a subprocess that uploads."""
