"""Trains a preset once for each of several seeds, in `seed-N` folders under one folder."""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from coachlite.config.yaml_files import to_yaml
from coachlite.environments.factory import EnvFactory
from coachlite.errors import PresetError
from coachlite.experiments.jobs import Ended, Job, JobPool, Slots, require_independent_runs
from coachlite.experiments.run import run
from coachlite.loading.load import load_preset
from coachlite.loading.reading import Source, find_run
from coachlite.runs.files import read_record, write_record
from coachlite.runs.folder import SEEDS_FILE, RunFolder
from coachlite.runs.progress import Standing
from coachlite.runs.results import IN_SAMPLE, Evaluation, Summary, verdict_line
from coachlite.system.process import STARTED

log = logging.getLogger(__name__)

FORMAT = 1


@dataclass(frozen=True)
class SeedRun:
    seed: int
    summary: Summary | None  # None unless the run finished
    seconds: float  # the wall time of the seed's process
    error: str | None = None

    @cached_property
    def evaluation(self) -> Evaluation | None:
        """The evaluation that gives the seed's score."""
        return final_evaluation(self.summary) if self.summary else None

    @property
    def is_cut(self) -> bool:
        return bool(self.evaluation and self.evaluation.cut_episodes)

    def to_json(self, folder: RunFolder) -> dict[str, Any]:
        result = self.summary.to_json() if self.summary else {"status": "failed", "stop_reason": self.error}
        return {"seed": self.seed, "run_dir": str(folder.seed(self.seed).path), **result}

    def __str__(self) -> str:
        if not (summary := self.summary):
            return "failed"
        return str(summary.last_evaluation or summary.last_held_out or f"finished at step {summary.steps:,}")


def final_evaluation(summary: Summary) -> Evaluation | None:
    """Returns the run's last evaluation, or plays a new evaluation if `stop_at_return` ended the run.

    In that case the last evaluation is biased upwards, because the run stopped as soon as a score was high.
    """
    if summary.stop_reason != "stop_at_return":
        return summary.last_evaluation
    parameters = load_preset(None, run_dir=summary.run_dir, evaluate=True)
    return run(parameters, num_episodes=parameters.schedule.evaluation_episodes)


def seeds_report(runs: list[SeedRun], folder: RunFolder) -> str:
    """Returns the text that `train --seeds` prints."""
    lines, in_sample = [], False
    for each in runs:
        lines.append(f"seed-{each.seed}: {each}")
        if summary := each.summary:
            if verdict := verdict_line(summary.verdict, summary.why_no_verdict):
                lines.append(f"  {verdict}")
            in_sample |= bool(summary.last_evaluation and summary.last_evaluation.in_sample)
    return "\n".join([*lines, *[IN_SAMPLE] * in_sample, f"Folder of seeds: {folder.path}"])


def score_text(score: float | None) -> str:
    return "none" if score is None else f"{score:.{1 if abs(score) >= 10 else 2}f}"


def score_texts(
    seeds: list[int],
    scores: list[float | None],
    cut_seeds: list[int],
    text: Callable[[float], str] = score_text,
) -> list[str]:
    """Formats each seed's score. A missing score is `cut` if evaluation was cut off, or else `failed`."""
    return [
        text(score) if score is not None else "cut" if seed in cut_seeds else "failed"
        for seed, score in zip(seeds, scores, strict=True)
    ]


def train_to_score(preset: Source, seeds: Sequence[int], folder: Path, slots: Slots) -> list[SeedRun]:
    """Trains the seeds that have not finished, and returns a `SeedRun` for each of `seeds`, in that order.

    A finished seed is never trained further, since extra training would inflate the preset's score.
    """
    runs = {run.seed: run for run in train_seeds(preset, {}, seeds, folder, slots, resume=True, extend=False)}
    return [runs[seed] for seed in seeds]


def train_seeds(
    preset: Source,
    overrides: Mapping[str, Any],
    seeds: Sequence[int],
    folder: Path,
    slots: Slots,
    *,
    resume: bool = False,
    init_from: str | None = None,
    extend: bool = True,
) -> list[SeedRun]:
    """Trains each seed in a subfolder of `folder`, and returns the runs sorted by seed.

    With `resume`, the seeds that are already in the folder are included. If `max_seconds` or a callback
    stopped such a seed, the seed trains further, unless `extend` is false.
    """
    group = RunFolder(folder)
    if isinstance(preset, str) and Path(preset).absolute() == group.path and group.holds_seeds():
        preset = None  # the user named the folder, so its stored preset is used
    if group.holds_run():
        raise PresetError(f"{group.path} holds a single run, not seeds. Choose another folder.")
    if not (resume and group.holds_seeds()):
        group.require_vacant()
    was_empty = not group.holds_seeds()
    with group.locked():
        try:
            seeds = list(dict.fromkeys([*seeds_in(group), *seeds]))
            waiting = [seed for seed in seeds if extend or not _has_finished(group.seed(seed))]
            jobs = _plan(group, preset, overrides, seeds, waiting, init_from, slots) if waiting else {}
            runs = _run_jobs(group, jobs, len(seeds), slots)
        except BaseException:
            if was_empty and not group.begun_seeds():
                (group.path / SEEDS_FILE).unlink(missing_ok=True)
                group.remove()
            raise
    return [runs.get(seed) or SeedRun(seed, group.seed(seed).read_summary(), 0.0) for seed in sorted(seeds)]


def seeds_to_resume(preset: str | None, run_dir: str | None) -> Path | None:
    """Returns the folder of seeds that `train --resume` refers to, or None if it refers to a single run."""
    if run_dir is None:
        newest = find_run(preset)
        if newest is None or (preset and newest.path == Path(preset).absolute()):
            return None
        return newest.path.parent if (newest.path.parent / SEEDS_FILE).exists() else None
    return Path(run_dir) if RunFolder(Path(run_dir)).holds_seeds() else None


def seeds_in(group: RunFolder) -> list[int]:
    """Returns the seeds that are listed in the folder's seeds.json or have begun training."""
    path = group.path / SEEDS_FILE
    planned = read_record(path, FORMAT, "seeds")["seeds"] if path.exists() else []
    if not (isinstance(planned, list) and all(type(seed) is int and seed >= 0 for seed in planned)):
        raise PresetError(f"{path}: seeds must be a list of whole numbers, such as [0, 1, 2].")
    return list(dict.fromkeys([*planned, *group.begun_seeds()]))


def _plan(
    group: RunFolder,
    preset: Source,
    overrides: Mapping[str, Any],
    seeds: list[int],
    waiting: list[int],
    init_from: str | None,
    slots: Slots,
) -> dict[Job, int]:
    """Validates the preset, writes seeds.json, and returns a job for each seed in `waiting` with work left.

    The preset is loaded only once, so that every seed gets the same settings, even if `Auto` chooses them or
    the user later edits the file.
    """
    path = group.path / SEEDS_FILE
    init_from = (read_record(path, FORMAT).get("init_from") if path.exists() else None) or init_from
    stored = {seed: file for seed in group.begun_seeds() if (file := group.seed(seed).preset).exists()}
    if preset is None and not stored:
        raise PresetError(f"{group.path} holds no run, so a preset is needed.")
    preset = preset or max(stored.values(), key=lambda file: file.stat().st_mtime).parent
    # If possible, load the preset as a seed that has already begun. Loading then resumes that seed, which
    # raises an error if the settings have changed.
    first = min(waiting, key=lambda seed: (seed not in stored, _is_complete(group.seed(seed))))
    start = Path(init_from) if init_from else None
    parameters = Job(group.seed(first).path, preset, {**overrides, "seed": first}, start).load()
    resolved = parameters.to_preset()
    waiting = [seed for seed in waiting if not _is_done(group.seed(seed), resolved | {"seed": seed})]
    if parameters.env:
        require_independent_runs(EnvFactory.of(parameters), min(slots.jobs, len(waiting)))

    if start and (found := find_run(start)):
        start = found.path
    write_record(path, {"format": FORMAT, "seeds": seeds, "init_from": start and str(start)})
    log.info("Training seeds %s in %s", ", ".join(map(str, seeds)), group.path)
    # For the jobs that start immediately, a time budget counts from the start of this command.
    is_timed = "schedule.budget_seconds" in overrides and not slots.on_ray
    first_round = waiting[: slots.jobs] if is_timed else []
    return {
        Job(
            group.seed(seed).path, resolved, {"seed": seed}, start, STARTED if seed in first_round else None
        ): seed
        for seed in waiting
    }


def _has_finished(folder: RunFolder) -> bool:
    return (summary := folder.read_summary()) is not None and summary.status == "finished"


def _is_complete(folder: RunFolder) -> bool:
    """Returns whether the run reached `total_steps` or `stop_at_return`, and so has no work left."""
    summary = folder.read_summary()
    return summary is not None and summary.stop_reason in ("total_steps", "stop_at_return")


def _is_done(folder: RunFolder, preset: dict[str, Any]) -> bool:
    """Returns whether the run is complete and its stored preset equals `preset`."""
    with contextlib.suppress(OSError):
        return _is_complete(folder) and folder.preset.read_bytes() == to_yaml(preset).encode()
    return False


def _run_jobs(group: RunFolder, jobs: dict[Job, int], total: int, slots: Slots) -> dict[int, SeedRun]:
    """Runs the jobs, logs each outcome, and returns the runs by seed.

    Some errors in a new preset appear only when training begins. If the first job meets such an error, the
    error is raised once, and is not logged for every seed.
    """
    runs: dict[int, SeedRun] = {}
    unreported: list[SeedRun] = []
    is_preset_sound = bool(group.begun_seeds())
    with JobPool(slots, group.path, noun="seeds", total=total, done=total - len(jobs)) as pool:
        for job, event in pool.events(jobs):
            if not is_preset_sound and job is next(iter(jobs)):
                if isinstance(event, Ended) and event.status == "refused":
                    raise PresetError(event.reason)
                is_preset_sound = isinstance(event, Standing | Ended)
            if isinstance(event, Ended):
                summary = RunFolder(job.run_dir).read_summary() if event.status == "finished" else None
                seconds = time.monotonic() - pool.started_at[job]
                runs[jobs[job]] = SeedRun(jobs[job], summary, seconds, event.reason or None)
                unreported.append(runs[jobs[job]])
            while unreported and is_preset_sound:
                _log_outcome(unreported.pop(0))
    return runs


def _log_outcome(outcome: SeedRun) -> None:
    if outcome.summary:
        log.info("seed-%d finished: %s", outcome.seed, outcome)
    else:
        log.warning("seed-%d failed: %s", outcome.seed, outcome.error)
