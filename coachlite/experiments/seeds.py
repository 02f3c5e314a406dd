"""Training a preset once for each of several seeds, in `seed-N` folders under one folder."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from coachlite.config.yaml_files import to_yaml
from coachlite.errors import PresetError, RunError
from coachlite.experiments.jobs import Checked, Ended, Event, Job, JobPool, Slots
from coachlite.experiments.run import run
from coachlite.loading.load import is_auto, load_preset
from coachlite.loading.parallel_runs import require_independent_runs
from coachlite.loading.reading import Source, find_run
from coachlite.runs.files import read_record, write_record
from coachlite.runs.folder import SEEDS_FILE, RunFolder
from coachlite.runs.progress import Standing
from coachlite.runs.results import IN_SAMPLE, Evaluation, Summary
from coachlite.runs.verdict import verdict_line
from coachlite.system.process import STARTED

log = logging.getLogger(__name__)

FORMAT = 1


@dataclass(frozen=True)
class SeedRun:
    seed: int
    summary: Summary | None  # None unless it finished
    seconds: float  # of the whole process
    error: str | None = None

    @cached_property
    def evaluation(self) -> Evaluation | None:
        """The evaluation to score the seed by."""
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
    """The run's last evaluation. If its high score stopped the run, it is biased, and a new one is played."""
    if summary.stop_reason != "stop_at_return":
        return summary.last_evaluation
    parameters = load_preset(None, run_dir=summary.run_dir, evaluate=True)
    return run(parameters, num_episodes=parameters.schedule.evaluation_episodes)


def seeds_report(runs: list[SeedRun], folder: RunFolder) -> str:
    """What `train --seeds` prints."""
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
    """Each seed's score, or the reason that it has none."""
    return [
        text(score) if score is not None else "cut" if seed in cut_seeds else "failed"
        for seed, score in zip(seeds, scores, strict=True)
    ]


def train_to_score(preset: Source, seeds: Sequence[int], folder: Path, slots: Slots) -> list[SeedRun]:
    """Trains those of `seeds` that have not finished, and returns a run for each, in the same order.

    A finished seed never trains further, since its score would no longer be that of the preset.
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
    """Returns the runs in order of seed. With `resume`, they include the folder's earlier seeds.

    Earlier seeds that `max_seconds` or a callback stopped train further, unless `extend` is false.
    """
    group = RunFolder(folder)
    if isinstance(preset, str) and Path(preset).absolute() == group.path and group.holds_seeds():
        preset = None  # as with a single run, the folder stands for its preset
    if group.holds_run():
        raise PresetError(f"{group.path} holds a single run, not seeds. Choose another folder.")
    if not (resume and group.holds_seeds()):
        group.require_vacant()
    was_empty = not group.holds_seeds()
    with group.locked():
        try:
            runs = _Seeds(group, preset, overrides, seeds, init_from, extend).train(slots)
            return sorted(runs, key=lambda run: run.seed)
        except BaseException:
            if was_empty and not group.begun_seeds():
                (group.path / SEEDS_FILE).unlink(missing_ok=True)
                group.remove()
            raise


def seeds_to_resume(preset: str | None, run_dir: str | None) -> Path | None:
    """The folder that `train --resume` means, if it is one of seeds."""
    if run_dir is None:
        newest = find_run(preset)
        if newest is None or (preset and newest.path == Path(preset).absolute()):
            return None
        return newest.path.parent if (newest.path.parent / SEEDS_FILE).exists() else None
    return Path(run_dir) if RunFolder(Path(run_dir)).holds_seeds() else None


def seeds_in(group: RunFolder) -> list[int]:
    """Those that were asked for earlier, and those that have begun."""
    path = group.path / SEEDS_FILE
    planned = read_record(path, FORMAT, "seeds")["seeds"] if path.exists() else []
    if not (isinstance(planned, list) and all(type(seed) is int and seed >= 0 for seed in planned)):
        raise PresetError(f"{path}: seeds must be a list of whole numbers, such as [0, 1, 2].")
    return list(dict.fromkeys([*planned, *group.begun_seeds()]))


class _Seeds:
    """Validating a preset loads TensorFlow, which takes seconds. So the first job does that for all.

    Those that start beside it are held until it has. Later ones get the preset as it resolved it,
    and so never see an edit to the file.
    """

    def __init__(
        self,
        group: RunFolder,
        preset: Source,
        overrides: Mapping[str, Any],
        seeds: Sequence[int],
        init_from: str | None,
        extend: bool,
    ) -> None:
        self.group, self.overrides = group, overrides
        path = group.path / SEEDS_FILE
        record = read_record(path, FORMAT, "seeds") if path.exists() else {}
        begun = group.begun_seeds()
        self.seeds = list(dict.fromkeys([*seeds_in(group), *seeds]))
        self.init_from = record.get("init_from") or init_from
        stored = {seed: group.seed(seed).preset for seed in begun if group.seed(seed).preset.exists()}
        if preset is None and not stored:
            raise PresetError(f"{group.path} holds no run, so a preset is needed.")
        self.preset = preset or max(stored.values(), key=lambda file: file.stat().st_mtime).parent
        self.resolved: dict[str, Any] | None = None
        self.unchanged = [] if extend else list(filter(self._has_finished, self.seeds))
        order = sorted((seed for seed in self.seeds if seed not in self.unchanged), key=self._is_complete)
        # One that has begun goes first, since it can object to a change of settings.
        first = [seed for seed in order if seed in stored][:1]
        self.waiting = list(dict.fromkeys(first + order))
        self.was_begun, self.is_input_good = bool(stored), False
        self.started: dict[Job, tuple[int, float]] = {}

    def train(self, slots: Slots) -> Iterator[SeedRun]:
        require_independent_runs(self.preset, self.overrides, min(slots.jobs, len(self.waiting)))
        # Only this machine has the preset's files, and only a seed that has begun has the group's settings.
        adds_seeds = (
            self.was_begun and slots.jobs > 1 and not set(self.waiting) <= set(self.group.begun_seeds())
        )
        is_planned = is_auto(self.preset, self.overrides)  # once, for all the seeds
        if (slots.on_ray or adds_seeds or is_planned) and self.waiting:
            self._accept(self._job(self.waiting[0]).load().to_preset())
        ended: list[SeedRun] = []
        total, done = len(self.seeds), len(self.unchanged)
        with JobPool(slots, self.group.path, noun="seeds", total=total, done=done) as pool:
            for job, event in pool.events(self._jobs(pool)):
                if not self.is_input_good and job is next(iter(self.started)):
                    self._judge_input(event, pool)
                if isinstance(event, Ended):
                    ended.append(self._outcome(job, event))
                while ended and self.is_input_good:
                    yield _told(ended.pop(0))
        for seed in self.unchanged:
            yield SeedRun(seed, self.group.seed(seed).read_summary(), 0.0)

    def _judge_input(self, event: Event, pool: JobPool) -> None:
        """By the first job's events. Some faults of a new preset show only as training begins."""
        if isinstance(event, Ended) and event.status == "refused":
            raise PresetError(event.reason)
        if self.resolved is None and isinstance(event, Ended):
            raise RunError(f"Checking the preset failed: {event.reason}")
        if self.resolved is None and isinstance(event, Checked):
            self._accept(event.preset)
            for handle in pool.running.values():
                handle.go_on()
        self.is_input_good = isinstance(event, Standing | Ended) or (
            self.was_begun and isinstance(event, Checked)
        )

    def _accept(self, resolved: dict[str, Any]) -> None:
        self.resolved = resolved
        if self.init_from and (start := find_run(self.init_from)):
            self.init_from = str(start.path)
        record = {"format": FORMAT, "seeds": self.seeds, "init_from": self.init_from}
        write_record(self.group.path / SEEDS_FILE, record)
        log.info("Training seeds %s in %s", ", ".join(map(str, self.seeds)), self.group.path)

    def _job(self, seed: int) -> Job:
        run_dir, start = self.group.seed(seed).path, Path(self.init_from) if self.init_from else None
        if self.resolved is None:
            return Job(run_dir, self.preset, {**self.overrides, "seed": seed}, start, is_held=True)
        return Job(run_dir, self.resolved, {"seed": seed}, start)

    def _jobs(self, pool: JobPool) -> Iterator[Job]:
        for seed in self.waiting:
            if self._is_complete(seed) and self._has_resolved_preset(seed):
                self.unchanged.append(seed)
                pool.done += 1
            else:
                job = self._job(seed)
                if "schedule.budget_seconds" in self.overrides and not (pool.done or pool.slots.on_ray):
                    job = dataclasses.replace(job, started_at=STARTED)
                self.started[job] = seed, time.monotonic()
                yield job

    def _has_finished(self, seed: int) -> bool:
        summary = self.group.seed(seed).read_summary()
        return summary is not None and summary.status == "finished"

    def _is_complete(self, seed: int) -> bool:
        summary = self.group.seed(seed).read_summary()
        return summary is not None and summary.stop_reason in ("total_steps", "stop_at_return")

    def _has_resolved_preset(self, seed: int) -> bool:
        with contextlib.suppress(OSError):
            stored = self.group.seed(seed).preset.read_bytes()
            return self.resolved is not None and stored == to_yaml(self.resolved | {"seed": seed}).encode()
        return False

    def _outcome(self, job: Job, event: Ended) -> SeedRun:
        seed, started = self.started[job]
        summary = RunFolder(job.run_dir).read_summary() if event.status == "finished" else None
        return SeedRun(seed, summary, time.monotonic() - started, event.reason or None)


def _told(outcome: SeedRun) -> SeedRun:
    if outcome.summary:
        log.info("seed-%d finished: %s", outcome.seed, outcome)
    else:
        log.warning("seed-%d failed: %s", outcome.seed, outcome.error)
    return outcome
