"""Wrappers and filters between a simulator and the agent."""
