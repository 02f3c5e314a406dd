"""A log's observations beside its own actions or a policy's, as rows of numbers of about unit size."""

import numpy as np

from coachlite.datasets.dataset import Dataset
from coachlite.policy.normalization import CLIP

# Wider observations, such as images, are projected at random to fewer numbers.
MAX_WIDTH, PROJECTED_WIDTH = 512, 128


class Features:
    def __init__(
        self, dataset: Dataset, chosen: np.ndarray, following: np.ndarray, rng: np.random.Generator
    ) -> None:
        """The policy's actions at each step and after it, as [draw, step, ...]."""
        self._dataset, self._chosen, self._following = dataset, chosen, following
        self.draws = len(chosen)
        now, after = dataset.steps["observation"], dataset.steps["next_observation"]
        if now.shape[1] > MAX_WIDTH:
            projection = rng.standard_normal((now.shape[1], PROJECTED_WIDTH), np.float32)
            now, after = (
                np.concatenate([part @ projection for part in np.array_split(rows, len(rows) // 1024 + 1)])
                for rows in (now, after)
            )
        if dataset.spaces.measurements_size:
            now = np.hstack([now, dataset.steps["measurements"]])
            after = np.hstack([after, dataset.steps["next_measurements"]])
        centre, scale = now.mean(0, dtype=float), now.std(0, dtype=float)
        # Standardising a rare flag would make it huge.
        scale[((now == 0) | (now == 1)).all(0)] = 0.5
        scale[scale == 0] = 1
        self.observations, self._next_observations = (
            np.clip((rows - centre.astype(np.float32)) / scale.astype(np.float32), -CLIP, CLIP)
            for rows in (now, after)
        )

    def logged(self, rows: np.ndarray) -> np.ndarray:
        return self._joined(self.observations[rows], self._dataset.steps["action"][rows])

    def chosen(self, rows: np.ndarray, draw: int) -> np.ndarray:
        return self._joined(self.observations[rows], self._chosen[draw][rows])

    def following(self, rows: np.ndarray, draw: int) -> np.ndarray:
        return self._joined(self._next_observations[rows], self._following[draw][rows])

    def _joined(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        space = self._dataset.spaces.actions
        entries, sizes = actions.reshape(*observations.shape[:-1], -1), space.sizes if space.discrete else []
        one_hots = [entries[..., [n]] == np.arange(size) for n, size in enumerate(sizes)]
        return np.concatenate([observations, *one_hots, entries[..., len(sizes) :]], -1, dtype=np.float32)
