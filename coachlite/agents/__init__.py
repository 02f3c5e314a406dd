"""The agents, their families and the training loop."""
