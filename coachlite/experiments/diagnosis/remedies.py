"""Changes to try that several findings share. Each names only keys that the run's own agent has."""

import math
from typing import Any

from coachlite.experiments.diagnosis.record import Record


def starting_rate(rate: Any) -> float:
    """Of a setting that may be a schedule."""
    return max(rate["from"], rate["to"]) if isinstance(rate, dict) else rate


def slower_learning(record: Record) -> str:
    keys = [key for key in ("agent.learning_rate", "agent.critic_learning_rate") if record.settings.get(key)]
    rates = {key: min(starting_rate(record.settings[key]) / 3, 1e-3) for key in keys}
    return " ".join(f"--set {key}={rate:.1g}" for key, rate in rates.items()) or "a longer run"


def longer_run(record: Record, times: int) -> str:
    if record.summary.status in ("running", "interrupted", "unfinished", "failed"):
        return "let it go on" if record.summary.status == "running" else "finish it with --resume"
    if record.summary.stop_reason == "max_seconds":
        return "go on with --resume"
    if record.summary.stop_reason == "budget_seconds":
        seconds = math.ceil(times * record.settings["schedule.budget_seconds"])
        return f"train for longer, with --seconds {seconds}"
    return f"train for longer, with --set schedule.total_steps={times * record.steps}"


def novelty_bonus(record: Record) -> str:
    if record.settings.get("exploration.distillation"):
        return longer_run(record, 4)
    return "reward novelty, with --set exploration.distillation.weight=1"
