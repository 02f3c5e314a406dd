"""Exploration: how an action is chosen from a network's output."""
