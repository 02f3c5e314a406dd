"""When something that recurs is due."""

import math


class Every:
    """Due whenever the step has passed a multiple of `steps` since it was last done. With 0, never."""

    def __init__(self, steps: int | None, last: int = 0) -> None:
        self.steps = steps
        self.done_at(last)

    def done_at(self, step: int) -> None:
        self.last = step
        self.next = (step // self.steps + 1) * self.steps if self.steps else math.inf
