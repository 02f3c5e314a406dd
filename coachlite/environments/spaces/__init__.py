"""Observations and actions, between the environment's terms and the agent's."""
