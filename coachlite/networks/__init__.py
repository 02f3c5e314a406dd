"""Keras models and layers, and the settings that TensorFlow runs them with."""
