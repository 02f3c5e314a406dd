"""Environment workers as Ray actors."""

import contextlib
import math
import os
import tempfile
from pathlib import Path
from typing import Any

from coachlite.config.bundle import Bundle
from coachlite.environments.vector.host import Host, Share
from coachlite.errors import PresetError, UserCodeError
from coachlite.system.cluster import import_ray
from coachlite.system.pickling import pack, unpack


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
        self.indices, settings = share.indices, share.parameters.env
        self._ray = ray = import_ray()
        # A CPU each or, where there are too few, equal shares of one. Otherwise some would never start.
        sharing = math.ceil(settings.num_workers / max(1, ray.cluster_resources().get("CPU", 0)))
        actor_class = ray.remote(num_cpus=(1000 // sharing) / 1000, scheduling_strategy="SPREAD")(_Actor)
        bundle = Bundle(settings.model_dump())
        self._actor = actor_class.remote(bundle, pack(share))

    def send(self, method: str, arguments: tuple[Any, ...]) -> None:
        self._reply = self._actor.answer.remote(pack((method, arguments)))

    def receive(self) -> Any:
        try:
            return unpack(self._ray.get(self._reply))
        except self._ray.exceptions.RayError as error:
            copies = ", ".join(map(str, self.indices))
            return UserCodeError(f"The Ray actor of environment {copies} was lost:\n{error}")

    def hang_up(self) -> None:
        self._reply = self._actor.close.remote()

    def end(self, patience: float) -> None:
        with contextlib.suppress(self._ray.exceptions.RayError):
            self._ray.get(self._reply, timeout=patience)
        self._ray.kill(self._actor)
