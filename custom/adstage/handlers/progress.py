"""A training's progress bar and its history."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
from ignite.engine import Events
from monai.engines.trainer import SupervisedTrainer
from monai.utils.misc import is_scalar
from tqdm import tqdm

from adstage.errors import InputError
from adstage.handlers.evaluator import ScanEvaluator
from adstage.machine import rank

EPOCH_ENDED = Events.EPOCH_COMPLETED | Events.TERMINATE


def _columns(prefix: str, own: dict[str, float], declared: dict[str, Any]) -> dict[str, float]:
    """Our figures and the declared metrics that are single numbers. One that differs from ours stands apart."""
    columns = {prefix + name: value for name, value in own.items()}
    for name, value in declared.items():
        if is_scalar(value):
            column = prefix + name.removeprefix(prefix)
            if not np.isclose(columns.setdefault(column, float(value)), float(value), equal_nan=True):
                columns[f"{column}_declared"] = float(value)
    return columns


class Progress:
    """Shows a bar, stops on a loss that is not finite, and after each epoch records a row of ``history``.

    The last epoch is always validated, whatever the interval, and even if a handler ends the training early.
    """

    def __init__(
        self, validator: ScanEvaluator, listeners: Sequence[Callable[[dict], None]] = (), quiet: bool = False
    ) -> None:
        self.validator, self.listeners, self.quiet = validator, listeners, quiet or rank() > 0
        self.history: list[dict[str, float]] = []
        self.losses: list[float] = []
        self.validated = False  # since the last step
        self.bar = tqdm(disable=True)

    def attach(self, engine: SupervisedTrainer) -> None:
        self.validator.add_event_handler(Events.COMPLETED, lambda: setattr(self, "validated", True))
        engine.add_event_handler(Events.STARTED, self._start)
        engine.add_event_handler(Events.ITERATION_STARTED, lambda: setattr(self, "validated", False))
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._step)
        engine.add_event_handler(EPOCH_ENDED, self._record)

    def _start(self, engine: SupervisedTrainer) -> None:
        self.bar = tqdm(
            desc="Training",
            total=engine.state.max_epochs * engine.state.epoch_length,
            initial=engine.state.iteration,
            disable=self.quiet,
            mininterval=1 if sys.stderr.isatty() else 30,
            delay=1,
        )

    def _step(self, engine: SupervisedTrainer) -> None:
        output = engine.state.output
        self.losses.append(output[0]["loss"] if isinstance(output, list) else output["loss"].item())
        if not math.isfinite(self.losses[-1]):
            raise InputError(f"The loss became NaN in epoch {engine.state.epoch}. Lower learning_rate and train again.")
        self.bar.update()

    def _record(self, engine: SupervisedTrainer) -> None:
        if not self.losses:  # the epoch in which it was stopped has its row
            return
        if dist.is_initialized():  # each process validates with its own batch statistics, so the first decides
            dist.broadcast_object_list(stopping := [engine.should_terminate])
            engine.should_terminate = stopping[0]
        epoch = engine.state.epoch
        row = {"epoch": epoch} | _columns("train_", {"loss": float(np.mean(self.losses))}, engine.state.metrics)
        if (epoch == engine.state.max_epochs or engine.should_terminate) and not self.validated:
            self.validator.run(epoch)
        if self.validated:
            scores = self.validator.scores
            row |= _columns("val_", {"loss": scores.loss} | scores.scored().values(), self.validator.state.metrics)
        self.history.append(row | {"learning_rate": engine.optimizer.param_groups[0]["lr"]})
        self.losses.clear()
        shown = {name: row[name] for name in ("epoch", "val_loss", "val_auc") if name in row}
        self.bar.set_postfix(shown, refresh=False)
        for listener in self.listeners:
            listener(row)
