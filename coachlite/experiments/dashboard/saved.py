"""The runs as a saved page holds them. Such a page gets passed on, so it has nothing that may be a secret."""

import contextlib
import time
from collections import defaultdict
from typing import Any

from coachlite.config.withholding import changes, shareable_sentence
from coachlite.errors import PresetError
from coachlite.experiments.dashboard.details import as_text, environment_of
from coachlite.experiments.dashboard.runs import Runs
from coachlite.experiments.results.groups import Run, by_dotted_key
from coachlite.experiments.results.settings import extended_preset
from coachlite.training.shareable import shareable_preset


def snapshot(runs: Runs) -> dict[str, Any]:
    labels = _Labels()
    shared = [_shareable(each, runs.details(each["id"]), runs[each["id"]], labels) for each in runs.now()]
    return {"time": time.time(), "runs": shared}


class _Labels:
    """Numbers the withheld values that would read alike, so that the page still sees that they differ."""

    def __init__(self) -> None:
        self._originals: defaultdict[tuple[str, str], list[str]] = defaultdict(list)

    def of(self, key: str, original: str, shared: str) -> str:
        if shared == original:
            return shared
        if original not in (known := self._originals[key, shared]):
            known.append(original)
        number = known.index(original) + 1
        return shared.replace("<missing: ", "<") + f" ({number})" * (number > 1)


def _shareable(overview: dict[str, Any], details: Any, run: Run, labels: _Labels) -> dict[str, Any]:
    preset: dict[str, Any] = {}
    with contextlib.suppress(PresetError):  # the details say why
        preset = extended_preset(run)
    disclose = by_dotted_key(preset).get("visualization.disclose") or []
    shared = shareable_preset(preset, [disclose] if isinstance(disclose, str) else disclose)
    withheld, settings = [value for _, value in changes(preset, shared)], by_dotted_key(shared)

    def sentences(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: sentences(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(sentences, value))
        return shareable_sentence(value, withheld) if isinstance(value, str) else value

    return overview | {
        "environment": labels.of("environment", overview["environment"], environment_of(settings)),
        "reason": sentences(overview["reason"]),
        "details": {
            "signals": details["signals"],
            "settings": [
                [key, labels.of(key, text, as_text(settings[key])), scope]
                for key, text, scope in details["settings"]
                if key in settings
            ],
            "problems": sentences(details["problems"]),
            "diagnosis": sentences(details["diagnosis"]),
        },
    }
