"""How often `diagnose` names a planted fault first, and how often it finds one in a healthy run.

Usage: python -m benchmarks.scores.diagnose FOLDER planted [KIND ...] [--seeds 1,2,3,4,5]
       python -m benchmarks.scores.diagnose FOLDER healthy [PRESET or TASK ...] [--seeds 1]

Runs that FOLDER already holds are not trained again, so a changed rule is judged in seconds. `healthy` with
no names takes every bundled preset that expects a score, and every task of the suite, which is trained by
`Auto` for 100,000 steps and has reached its score at 0.9.
"""

import argparse
import json
from pathlib import Path

from coachlite.system.process import prepare_for_libraries

prepare_for_libraries(verbose=False)

import coachlite  # noqa: E402
from benchmarks.scores.planted import FAULTS  # noqa: E402
from coachlite.config.presets import bundled_presets  # noqa: E402
from coachlite.environments.tasks import HELD_OUT, TUNING  # noqa: E402
from coachlite.experiments.diagnosis.findings import diagnose  # noqa: E402
from coachlite.experiments.results.groups import Run  # noqa: E402

TASKS = {task.__name__: task for task in (*TUNING, *HELD_OUT)}
TASK_STEPS, TASK_SCORE = 100_000, 0.9


def kinds_found(run_dir, preset, overrides):
    if not run_dir.exists():
        from coachlite.experiments.run import run

        try:
            run(coachlite.load_preset(preset, overrides=overrides | {"compute.threads": 1}, run_dir=run_dir))
        except coachlite.RunError as error:  # as when it diverges
            print(f"{run_dir}: {error}")
    return [finding.kind for finding in diagnose(run_dir).findings]


def planted(folder, kinds, seeds):
    for kind in kinds or FAULTS:
        preset, fault = FAULTS[kind]
        found = [
            kinds_found(folder / kind / f"seed-{seed}", preset, fault | {"seed": seed}) for seed in seeds
        ]
        misses = [each for each in found if each[:1] != [kind]]
        print(f"{kind}: first in {len(seeds) - len(misses)} of {len(seeds)}", *misses, flush=True)


def has_reached_score(name, run_dir):
    if name not in TASKS:
        run = Run.at(run_dir, name)
        return run.summary.last_reaches(run.settings()["expect.min_return"])
    if not (file := run_dir / "score.json").exists():
        from coachlite.experiments.benchmark import Scale

        file.write_text(json.dumps(Scale(TASKS[name], 5000).score(coachlite.load_policy(run_dir))))
    return json.loads(file.read_text()) >= TASK_SCORE


def healthy(folder, names, seeds):
    faulted = []
    for name in names or [*filter(expects_score, bundled_presets()), *TASKS]:
        preset, overrides = name, {}
        if name in TASKS:
            preset = f"coachlite.environments.tasks:{name}"
            overrides = {"schedule.total_steps": TASK_STEPS}
        for seed in seeds:
            run_dir = folder / name / f"seed-{seed}"
            kinds = kinds_found(run_dir, preset, overrides | {"seed": seed})
            if is_counted := has_reached_score(name, run_dir):
                faulted.append(bool(set(kinds) - {"still_improving"}))
            print(name, seed, "reached its score" if is_counted else "fell short", *kinds, flush=True)
    print(
        f"Of {len(faulted)} runs that reached their score, {sum(faulted)} got a finding but still_improving."
    )


def expects_score(name):
    return coachlite.load_preset(name).expect.min_return is not None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("part", choices=["planted", "healthy"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seeds", type=lambda text: [int(seed) for seed in text.split(",")])
    given = parser.parse_args()
    if given.part == "planted":
        planted(given.folder, given.names, given.seeds or [1, 2, 3, 4, 5])
    else:
        healthy(given.folder, given.names, given.seeds or [1])
