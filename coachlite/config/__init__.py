"""Reading, merging and describing presets."""
