"""What the commands do: one run, seeds, tuning, benchmarks, results, diagnosis, estimates and export."""
