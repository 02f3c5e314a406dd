"""Jobs that run in the test's own process, which has TensorFlow already."""

import contextlib
from pathlib import Path
from unittest import mock

from coachlite.config.yaml_files import document_from, to_yaml
from coachlite.experiments.jobs import Ended, Slots, work
from coachlite.runs import progress
from coachlite.runs.folder import RunFolder
from coachlite.runs.recorder import Recorder
from coachlite.runs.results import Evaluation, Summary


class Played:
    """A handle whose events come from a generator, one for each poll."""

    def __init__(self, events):
        self.events, self.is_stopped = events, False

    def poll(self):
        return [Ended("interrupted") if self.is_stopped else next(self.events)]

    def stop(self):
        self.is_stopped = True

    kill = stop


def trained(job):
    """Really trains, and then tells what happened."""
    events = []
    with mock.patch.object(progress, "_listeners", [events.append]):
        events.append(work(job))
    yield from (event for event in events if not isinstance(event, Summary))


def scripted(curve):
    """Trains nothing. `curve(parameters)` gives the return at each evaluation."""

    def events(job):
        parameters = job.load()
        folder, summary = RunFolder(job.run_dir), Summary(job.run_dir, status="interrupted")  # until it ends
        folder.write_summary(summary)
        folder.write_preset(parameters.to_preset())
        Recorder(folder.path, None).close()
        for ordinal, score in enumerate(curve(parameters), 1):
            summary.steps = ordinal * parameters.schedule.evaluate_every
            summary.last_evaluation = Evaluation(1, score, 0.0, 1.0, [score], summary.steps)
            yield summary.last_evaluation
        summary.status, summary.stop_reason = "finished", "total_steps"
        folder.write_summary(summary)
        yield Ended("finished")

    return events


@contextlib.contextmanager
def jobs_by(events):
    """Yields the list of the jobs that were started."""
    started = []

    def start(slots, job):
        started.append(job)
        return Played(events(job))

    with mock.patch.object(Slots, "start", start):
        yield started


def save(preset, name="preset.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(to_yaml(document_from(preset, "").data))
    return name


def cloning(folder=".", **sections):
    """Saves a preset that learns from a log of CartPole's shape, and the log beside it."""
    rows = (f"{step // 4},{step % 3},0,0,0,{step % 2},1,{int(step % 4 == 3)}\n" for step in range(80))
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "log.csv").write_text(
        "episode,obs_0,obs_1,obs_2,obs_3,action,reward,terminated\n" + "".join(rows)
    )
    preset = {
        "dataset": {"path": "log.csv"},
        "agent": {"type": "BC", "batch_size": 8},
        "network": {"hidden": [8]},
        "compute": {"compile": "eager"},
        "schedule": {"total_steps": 2, "evaluation_episodes": 1},
    }
    return save(preset | sections, f"{folder}/cloning.yaml")
