"""MLflow and Weights & Biases: a callback in the trainer, and a process that talks to the library."""
