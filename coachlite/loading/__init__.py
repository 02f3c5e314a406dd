"""Turns a preset into validated tuning parameters."""
