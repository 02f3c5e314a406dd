"""Losses and targets, as stateless functions of tensors."""
