"""Policies, which turn observations into actions. Nothing in this package imports TensorFlow."""
