"""Handlers of the trainer: seeds, progress, the best weights, and resuming after a kill."""

import io
import math
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from tqdm import tqdm

from adstage.errors import InputError
from adstage.files import digest, write_bytes
from adstage.ledger import Ledger
from adstage.machine import rank, world_size
from adstage.model.dataset import EvenBatches
from adstage.notes import say

CHECKPOINT = "checkpoint.pt"
LOSS_SPREAD = 0.3  # between scans, of the change in loss from one epoch to another


class Reseed:
    """Seeds each epoch from its number, so a resumed run draws what an uninterrupted one would."""

    def __init__(self, seed: int, batches: EvenBatches) -> None:
        self.seed, self.batches = seed, batches

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self)

    def __call__(self, engine: Engine) -> None:
        self.batches.epoch = engine.state.epoch
        torch.manual_seed(int(np.random.SeedSequence([self.seed, engine.state.epoch, rank()]).generate_state(1)[0]))


class Progress:
    """Shows a bar, stops on a loss that is not finite, and after each epoch records a row of ``history``.

    The last epoch is always validated, whatever the interval.
    """

    def __init__(self, validator: Any, listeners: Sequence[Callable[[dict], None]] = (), quiet: bool = False) -> None:
        self.validator, self.listeners, self.quiet = validator, listeners, quiet or rank() > 0
        self.history: list[dict[str, float]] = []
        self.losses: list[float] = []
        self.validated = False  # in this epoch
        self.bar = tqdm(disable=True)

    def attach(self, engine: Engine) -> None:
        self.validator.add_event_handler(Events.COMPLETED, lambda: setattr(self, "validated", True))
        engine.add_event_handler(Events.STARTED, self._start)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._step)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._record)

    def _start(self, engine: Any) -> None:
        state = engine.state
        total = state.max_epochs * state.epoch_length
        self.bar = tqdm(
            desc="Training",
            total=total,
            initial=state.iteration,
            disable=self.quiet,
            mininterval=1 if sys.stderr.isatty() else 30,
            delay=1,
        )

    def _step(self, engine: Any) -> None:
        self.losses.append(engine.state.output["loss"].item())
        if not math.isfinite(self.losses[-1]):
            raise InputError(f"The loss became NaN in epoch {engine.state.epoch}. Lower learning_rate and train again.")
        self.bar.update()

    def _record(self, engine: Any) -> None:
        row = {"epoch": engine.state.epoch, "train_loss": float(np.mean(self.losses))}
        if row["epoch"] == engine.state.max_epochs and not self.validated:
            self.validator.run(engine.state.epoch)
        if self.validated:
            row |= {f"val_{name}": value for name, value in self.validator.state.metrics.items()}
        self.validated = False
        self.history.append(row | {"learning_rate": engine.optimizer.param_groups[0]["lr"]})
        self.losses.clear()
        self.bar.set_postfix(
            {name: row[name] for name in ("epoch", "val_loss", "val_auc") if name in row}, refresh=False
        )
        for listener in self.listeners:
            listener(row)


class Checkpoints:
    """Keeps the best weights on validation, and all that a restart needs, after every epoch.

    The best are the latest whose loss is within chance of the lowest, since with few validation ``scans`` a network
    that has hardly learned can have the lowest by luck. When training ends, the network holds them.
    """

    def __init__(
        self,
        folder: Ledger,
        identity: object,
        network: torch.nn.Module,
        parts: dict[str, Any],
        progress: Progress,
        scans: int,
    ) -> None:
        self.folder, self.path, self.identity = folder, folder.path / CHECKPOINT, digest(identity, world_size())
        self.network, self.progress = network, progress
        self.parts, self.chance = {"network": network, **parts}, LOSS_SPREAD / math.sqrt(scans)
        self.best: dict[str, Any] = {}

    def attach(self, engine: Engine) -> None:
        if rank() == 0:
            engine.add_event_handler(Events.EPOCH_COMPLETED, self._save)

    def _resume(self, trainer: Engine) -> None:
        try:
            saved = torch.load(self.path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise InputError(f"{self.path} is damaged. Delete it to train from the start.") from error
        if saved["identity"] != self.identity:
            raise InputError(
                f"{self.path.parent} holds an unfinished run with other data or options. "
                "Repeat its command to resume it, or choose another --out."
            )
        for name, part in self.parts.items():
            part.load_state_dict(saved[name])
        self.best, self.progress.history = saved["best"], saved["history"]
        trainer.state.epoch, trainer.state.iteration = len(saved["history"]), saved["iteration"]
        say(f"Resuming after epoch {trainer.state.epoch}.")
        for listener in self.progress.listeners:
            for row in saved["history"]:
                listener(row)

    def _save(self, engine: Any) -> None:
        losses = [row.get("val_loss", math.inf) for row in self.progress.history]
        if "val_loss" in self.progress.history[-1] and losses[-1] <= min(losses) + self.chance:
            weights = {name: value.clone() for name, value in self.network.state_dict().items()}
            self.best = {"epoch": engine.state.epoch, "weights": weights}
        saved = {"identity": self.identity, "best": self.best, "history": self.progress.history}
        saved |= {"iteration": engine.state.iteration} | {name: part.state_dict() for name, part in self.parts.items()}
        stream = io.BytesIO()
        torch.save(saved, stream)
        write_bytes(self.folder.file(CHECKPOINT), stream.getvalue())

    def train(self, trainer: Any) -> None:
        """Run the trainer from wherever it got to."""
        if self.path.exists():
            self._resume(trainer)
        if trainer.state.epoch < trainer.state.max_epochs:
            try:
                trainer.run()
            finally:  # or an error's line would follow on the bar's
                self.progress.bar.close()
        if rank() == 0:
            self.network.load_state_dict(self.best["weights"])
