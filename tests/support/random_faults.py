"""Draws runs and sequences of faults, and holds each resumed run to its unbroken twin.

    python tests/support/random_faults.py [--cases 300] [--first 0]

The rule: the two are equal, or `exact_resume` is false and a warning said why. Where docs/resume.md promises
exactness they must be equal. A case follows from its number, so `--first N --cases 1` repeats it.
Exits 1 if any case breaks the rule.
"""

import argparse
import contextlib
import errno
import json
import logging
import os
import random
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from coachlite.system.process import prepare_for_libraries

prepare_for_libraries(verbose=False)

import faulty  # noqa: E402
from run_contents import contents, same  # noqa: E402

import coachlite  # noqa: E402
from coachlite.agents.registry import AGENTS  # noqa: E402
from coachlite.experiments.run import run  # noqa: E402

WITH_STATE = ("WithState", "GloballyRandom", "Batched")
LEVELS = ("Tank", "Tank", "SeedsNumpy", "Wears", "WithState", *WITH_STATE)
WRAPPERS = ("gymnasium.wrappers:RecordEpisodeStatistics", "faulty:Halved", "faulty:Smoothed")
SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")
MOST_CALLS = {"step": 70, "reset": 12, "get_state": 4, "callback": 10, "disk": 30}
SMALL = {"batch_size": 8, "train_every": 24, "updates_per_train": 1, "rollout_steps_per_env": 16, "epochs": 1}


class Fault(NamedTuple):
    place: str
    kind: str  # raise, exit, or a signal's name
    call: int


class Case(NamedTuple):
    preset: dict[str, Any]
    faults: list[Fault]
    is_promised: bool


def draw(number: int) -> Case:
    rng = random.Random(number)
    online = [name for name in sorted(AGENTS.names()) if not AGENTS.find(name)[1].learns_offline]
    name = rng.choice(online)
    agent_class, level, copies = AGENTS.find(name)[1], rng.choice(LEVELS), rng.choice([1, 1, 2, 3])
    is_single = level != "Batched"
    env = {
        "level": f"faulty:{level}",
        "kwargs": {"continuous": rng.choice(agent_class.action_kinds) == "continuous"},
        "num_envs": copies,
        "num_workers": rng.randint(1, min(copies, 2)) if is_single and rng.random() < 0.2 else 0,
        "wrappers": [wrapper for wrapper in WRAPPERS if is_single and rng.random() < 0.2],
        "filters": {"frame_stack": 2} if is_single and rng.random() < 0.2 else {},
    }
    fields = agent_class.Settings.model_fields
    preset = {
        "seed": number,
        "env": env,
        "agent": {"type": name} | {key: value for key, value in SMALL.items() if key in fields},
        "network": {"hidden": [8]},
        "compute": {"compile": "eager", "threads": 1},
        "callbacks": rng.choice([[], ["faulty:Watcher"], ["faulty:Curriculum"]]),
        "schedule": {
            "total_steps": 144,
            "heatup_steps": 48 if "train_every" in fields else 0,
            "checkpoint_every": rng.choice([20, 50, 0]),
            "keep_checkpoints": rng.randint(1, 3),
            "evaluate_every": rng.choice([0, 40]),
            "evaluation_episodes": 2,
            "log_every": 30,
        },
    }
    places = ["step", "step", "step", "reset", "disk"]
    places += ["get_state"] * (level in WITH_STATE) + ["callback"] * bool(preset["callbacks"])
    faults = []
    for place in rng.choices(places, k=rng.randint(1, 4)):
        kinds = ["raise", "exit" if env["num_workers"] else "raise", rng.choice(SIGNALS)]
        kind = "raise" if place == "disk" else rng.choice(kinds)
        faults.append(Fault(place, kind, rng.randint(1, MOST_CALLS[place] // copies + 1)))
    shares_numpy = level == "SeedsNumpy" and copies > max(env["num_workers"], 1)
    hides_state = level in WITH_STATE and "faulty:Smoothed" in env["wrappers"]
    return Case(preset, faults, not (level == "Wears" or shares_numpy or hides_state))


@contextlib.contextmanager
def cued(fault: Fault, mark: Path) -> Iterator[None]:
    cue = fault._asdict() | {"mark": str(mark), "trainer": os.getpid()}
    fsync = os.fsync

    def fsync_until_full(descriptor: int) -> None:
        with contextlib.suppress(ConnectionError):
            faulty.reach("disk")
        if fault.place == "disk" and mark.exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    faulty.calls.clear()
    with mock.patch.dict(os.environ, {faulty.CUE: json.dumps(cue)}), mock.patch("os.fsync", fsync_until_full):
        yield


def launch(case: Case, run_dir: Path) -> None:
    run(coachlite.load_preset(case.preset, run_dir=run_dir, resume=True))


class Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.texts: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.texts.append(record.getMessage())


def trial(case: Case, folder: Path, met: Counter[str], warnings: list[str]) -> str:
    """The verdict, which begins with BROKEN where the rule is."""
    launch(case, folder / "unbroken")
    warnings.clear()
    is_promised = case.is_promised
    for number, fault in enumerate(case.faults):
        mark = folder / f"fault-{number}"
        try:
            with cued(fault, mark):
                launch(case, folder / "broken")
        except (coachlite.RunError, coachlite.PresetError, KeyboardInterrupt):
            if not mark.exists():
                raise
        if mark.exists():
            met[fault.kind if fault.kind in SIGNALS else f"{fault.kind} in {fault.place}"] += 1
            # With no checkpoint before it, there is none to go back to.
            is_promised &= not (
                fault[0] == "get_state" and fault.kind not in SIGNALS and mark.read_text() == "0"
            )
    launch(case, folder / "broken")
    expected, found = contents(folder / "unbroken"), contents(folder / "broken")
    if not found["summary"]["exact_resume"]:
        reasons = [text for text in warnings if text.startswith("This resume is not exact: ")]
        if is_promised or not reasons:
            return f"BROKEN: not exact, {'though promised' if reasons else 'and no warning'} {reasons[:1]}"
        return "not exact, with a warning, where nothing is promised"
    if differences := [name for name in expected if not same(expected[name], found[name])]:
        return f"BROKEN: called exact, but differs in {', '.join(differences)}"
    return "identical, after going back" if any("goes back" in text for text in warnings) else "identical"


def interrupt(number: int, frame: object) -> None:
    """Outside training, where a signal would end this process."""
    raise KeyboardInterrupt


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", type=int, default=300)
    parser.add_argument("--first", type=int, default=0)
    options = parser.parse_args()
    for name in SIGNALS:
        signal.signal(getattr(signal, name), interrupt)
    logger, handler = logging.getLogger("coachlite"), Warnings()
    logger.handlers, logger.propagate = [handler], False
    verdicts: Counter[str] = Counter()
    met: Counter[str] = Counter()
    for number in range(options.first, options.first + options.cases):
        case = draw(number)
        with tempfile.TemporaryDirectory() as folder:
            try:
                verdict = trial(case, Path(folder), met, handler.texts)
            except Exception as error:
                verdict = f"BROKEN: a launch with no fault failed with {error!r}"
        verdicts[verdict.partition(":")[0]] += 1
        if verdict.startswith("BROKEN"):
            print(f"Case {number}: {verdict}\n  {case}", flush=True)
    print("Faults met:", ", ".join(f"{name} {count}" for name, count in sorted(met.items())))
    print("\n".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    return int("BROKEN" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
