"""Converts observations, masks and actions between the environment's form and the agent's arrays."""
