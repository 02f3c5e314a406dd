"""Run a benchmark from the repository's root, as `python -m benchmarks.speed.scale`."""

import sys
from pathlib import Path

# Some benchmarks use the tests' environments, and their comparison of runs.
sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
