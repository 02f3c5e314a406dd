"""From a preset to validated tuning parameters."""
