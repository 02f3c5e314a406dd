"""Training and evaluating in an environment with several agents."""
