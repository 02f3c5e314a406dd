"""Whether the estimators converge to a known value, and how often their intervals cover it.

    python -m benchmarks.scores.estimates [--datasets 60] [--episodes 400] [--first-seed 1000] [--stochastic]

The problem is the tests' machine that wears out. A dataset takes about 3 s.
Give several sizes to see the error shrink.
"""

import argparse
import tempfile

import numpy as np

from coachlite.system.process import keep_freed_memory, prepare_for_libraries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, default=60)
    parser.add_argument("--episodes", type=int, nargs="+", default=[400])
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--stochastic", action="store_true")
    options = parser.parse_args()
    prepare_for_libraries(verbose=False)
    keep_freed_memory()
    import maintenance
    import tensorflow as tf

    from coachlite.config.dataset import DatasetSettings
    from coachlite.datasets.dataset import load_dataset
    from coachlite.experiments.estimates.importance import Quantity
    from coachlite.experiments.estimates.report import estimate_policy

    tf.config.threading.set_intra_op_parallelism_threads(1)
    agent = maintenance.Mechanic()
    truth = maintenance.true_value(maintenance.CAREFUL if options.stochastic else maintenance.CAREFUL.round())
    print(f"true value {truth:.3f}; the logged policy's {maintenance.true_value(maintenance.LOGGED):.3f}")
    for episodes in options.episodes:
        reports = []
        for seed in range(options.first_seed, options.first_seed + options.datasets):
            with tempfile.TemporaryDirectory() as folder:
                maintenance.record(episodes, np.random.default_rng([seed, episodes])).write_csv(
                    f"{folder}/log.csv"
                )
                dataset = load_dataset(DatasetSettings(path=f"{folder}/log.csv"), agent.spaces)
            quantity = Quantity.of(dataset, maintenance.DISCOUNT)
            reports.append(
                estimate_policy(
                    agent, dataset, quantity, stochastic=options.stochastic, seed=seed, unreliable=True
                )
            )
        size = np.median([report.effective_sample_size for report in reports])
        warned = sum(bool(report.warnings) for report in reports)
        print(f"{episodes:,} episodes: median effective sample size {size:.0f}; {warned} drew a warning")
        for name in reports[0].estimates:
            value, low, high = np.array([found for report in reports if (found := report.estimates[name])]).T
            print(
                f"  {name}: root mean square error {np.sqrt(np.mean((value - truth) ** 2)):.4f}, "
                f"mean error {np.mean(value - truth):+.4f}, median width {np.median(high - low):.3f}, "
                f"covered in {np.sum((low <= truth) & (truth <= high))} of {len(value)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
