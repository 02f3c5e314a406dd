"""Keras models, their optimiser, and the compiled paths for learning and acting."""
