"""A trainer's handler that prints its samples a second, validation and checkpoints included."""

import time

from ignite.engine import Engine, Events


class Stopwatch:
    def attach(self, engine: Engine) -> None:
        self.begun, self.samples = 0.0, 0
        engine.add_event_handler(Events.STARTED, lambda: setattr(self, "begun", time.perf_counter()))
        engine.add_event_handler(Events.ITERATION_STARTED, self._count)
        engine.add_event_handler(Events.COMPLETED, self._print)

    def _count(self, engine: Engine) -> None:
        self.samples += len(engine.state.batch["image"])

    def _print(self) -> None:
        print(f"samples/s {self.samples / (time.perf_counter() - self.begun)}")
