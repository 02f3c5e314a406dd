"""Reads, compares and plots stored runs, without importing TensorFlow or the user's code."""
