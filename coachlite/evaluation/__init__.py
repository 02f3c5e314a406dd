"""Playing policies without learning: the episode loop, baselines, opponents and the verdict."""
