"""Environment workers as Ray actors."""

import contextlib
import math
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from coachlite.config.bundle import Bundle
from coachlite.environments.vector.host import Host, Share, WorkerLost
from coachlite.errors import PresetError
from coachlite.system.cluster import import_ray
from coachlite.system.pickling import pack, unpack
from coachlite.system.watchdog import watched


class _Actor:
    """All travels pickled: the user's classes need the bundle first, and Ray's own arrays are read-only."""

    def __init__(self, bundle: Bundle, payload: bytes) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="coachlite-")
        self._host: Host | None = None
        os.environ.update(bundle.variables)
        try:
            bundle.unpack(Path(self._scratch.name).resolve())
            self._host = Host(unpack(payload))
        except PresetError as error:
            self._refusal = error

    def answer(self, request: bytes) -> bytes:
        return pack(self._host.answer(*unpack(request)) if self._host else self._refusal)

    def close(self) -> None:
        with self._scratch:
            if self._host:
                self._host.close()


class ActorWorker:
    def __init__(self, share: Share) -> None:
        self.share, settings = share, share.parameters.env
        self.name = f"The Ray actor of {share.name}"
        self._ray = ray = import_ray()
        # A CPU each or, where there are too few, equal shares of one. Otherwise some would never start.
        sharing = math.ceil(settings.num_workers / max(1, ray.cluster_resources().get("CPU", 0)))
        actor_class = ray.remote(num_cpus=(1000 // sharing) / 1000, scheduling_strategy="SPREAD")(_Actor)
        bundle = Bundle(settings.model_dump())
        self._actor = actor_class.remote(bundle, pack(share))

    def send(self, method: str, arguments: tuple[Any, ...]) -> None:
        self._reply = self._actor.answer.remote(pack((method, arguments)))

    @watched
    def receive(self, deadline: float) -> Any:
        """Raises `TimeoutError` at the deadline."""
        while not self._ray.wait([self._reply], timeout=min(max(deadline - time.monotonic(), 0), 1))[0]:
            if time.monotonic() >= deadline:
                raise TimeoutError
        try:
            return unpack(self._ray.get(self._reply))
        except self._ray.exceptions.RayError as error:
            return WorkerLost(f"{self.name} was lost:\n{error}")

    def whereabouts(self) -> tuple[str, str]:
        return self.name, "  a place that `ray stack` shows, on its node"

    def hang_up(self) -> None:
        self._reply = self._actor.close.remote()

    def end(self, patience: float) -> None:
        with contextlib.suppress(self._ray.exceptions.RayError):
            self._ray.get(self._reply, timeout=patience)
        self._ray.kill(self._actor)
