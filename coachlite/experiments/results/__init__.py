"""Reading runs as data, to compare and draw them. Nothing here loads TensorFlow or a run's imports."""
