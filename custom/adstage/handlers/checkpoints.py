"""The best weights of a training, and resuming it after a kill."""

import io
import math
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.engines.trainer import SupervisedTrainer
from monai.handlers.checkpoint_saver import CheckpointSaver
from monai.handlers.lr_schedule_handler import LrScheduleHandler
from monai.transforms.transform import Randomizable
from monai.utils.misc import is_scalar

from adstage.data.views import transform_of
from adstage.errors import InputError
from adstage.files import as_path, digest, write_bytes
from adstage.handlers.metrics import LogLikelihood
from adstage.handlers.progress import EPOCH_ENDED, Progress
from adstage.ledger import Ledger
from adstage.machine import rank, world_size
from adstage.networks.classifier import Classifier
from adstage.notes import say

CHECKPOINT = "checkpoint.pt"


def reseed(trainer: SupervisedTrainer, seed: int) -> None:
    """Seed an epoch from its number, so that a resumed run draws what an uninterrupted one would."""
    first, *others = np.random.SeedSequence([seed, trainer.state.epoch, rank()]).generate_state(3).tolist()
    torch.manual_seed(first)
    transform = transform_of(trainer.data_loader)
    for part, own_seed in zip((trainer.prepare_batch, transform), others, strict=True):
        if isinstance(part, Randomizable):
            part.set_random_state(own_seed)


class Checkpoints:
    """Keeps the best weights by the validator's key metric, and all that a restart needs, after every epoch.

    Of equal ones the latest are best. Log-likelihoods count as equal within chance, since with few
    validation scans a network that has hardly learned can set the record by luck.

    Args:
        identity: all that shapes the training. A checkpoint of another is not resumed.
        handlers: the others of the trainer and its validator, for the state of their schedules.
    """

    def __init__(
        self,
        *,
        folder: Ledger,
        identity: object,
        classifier: Classifier,
        handlers: Sequence[Any],
        progress: Progress,
        seed: int,
    ) -> None:
        self.folder, self.path, self.identity = folder, folder.path / CHECKPOINT, digest(identity, world_size())
        self.classifier, self.progress, self.seed = classifier, progress, seed
        self.parts: list[Any] = [classifier, *(h.lr_scheduler for h in handlers if isinstance(h, LrScheduleHandler))]
        self.best: dict[str, Any] = {"record": math.nan}
        if any(isinstance(h, CheckpointSaver) and as_path(h.save_dir) == folder.path / "models" for h in handlers):
            raise InputError(
                "The run's models folder is for its finished model. Give CheckpointSaver another save_dir."
            )

    def attach(self, engine: SupervisedTrainer) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, reseed, self.seed)
        if rank() == 0:
            engine.add_event_handler(EPOCH_ENDED, self._save)

    def _keep_if_best(self, epoch: int) -> None:
        validator, record = self.progress.validator, self.best["record"]
        name = validator.state.key_metric_name
        value = validator.state.metrics.get(name, math.nan)
        if not is_scalar(value):
            raise InputError(f"The key metric {name} must be one number, since it chooses the weights to keep.")
        if math.isnan(record) or validator.metric_cmp_fn(value, record):
            record = float(value)
        metric = validator.metrics.get(name)
        if math.isnan(record) or abs(value - record) <= (metric.chance if isinstance(metric, LogLikelihood) else 0):
            weights = {key: values.clone() for key, values in self.classifier.state_dict().items()}
            self.best = {"epoch": epoch, "record": record, "weights": weights}

    def _save(self, engine: SupervisedTrainer) -> None:
        if self.progress.validated:
            self._keep_if_best(engine.state.epoch)
        saved = {
            "identity": self.identity,
            "best": self.best,
            "history": self.progress.history,
            "iteration": engine.state.iteration,
            "ended": engine.state.epoch == engine.state.max_epochs or engine.should_terminate,
            "parts": [part.state_dict() for part in self.parts],
        }
        torch.save(saved, stream := io.BytesIO())
        write_bytes(self.folder.file(CHECKPOINT), stream.getvalue())

    def _resume(self, trainer: SupervisedTrainer) -> bool:
        """Take up the checkpoint's state, and return whether its training had ended."""
        try:
            saved = torch.load(self.path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise InputError(f"{self.path} is damaged. Delete it to train from the start.") from error
        if saved["identity"] != self.identity:
            raise InputError(
                f"{self.path.parent} holds an unfinished run with other data or options. "
                "Repeat its command to resume it, or choose another --out."
            )

        @trainer.on(Events.STARTED)  # no sooner, or a CheckpointLoader would undo it
        def restore() -> None:
            for part, state in zip(self.parts, saved["parts"], strict=True):
                part.load_state_dict(state)

        self.best, self.progress.history = saved["best"], saved["history"]
        trainer.state.epoch, trainer.state.iteration = len(saved["history"]), saved["iteration"]
        say(f"Resuming after epoch {trainer.state.epoch}.")
        for listener in self.progress.listeners:
            for row in saved["history"]:
                listener(row)
        return saved["ended"]

    def train(self, trainer: SupervisedTrainer) -> None:
        """Run the trainer from wherever it got to. Afterwards the first process's classifier holds the best weights."""
        if not trainer.state.epoch_length:
            raise InputError("The training data loader gives no batch. Lower its batch_size, or turn off drop_last.")
        optimised = {id(weights) for group in trainer.optimizer.param_groups for weights in group["params"]}
        if optimised.isdisjoint(map(id, self.classifier.parameters())):
            raise InputError("The optimizer has none of the classifier's weights. Give it $@classifier.parameters().")
        self.parts.append(trainer.optimizer)
        ended = self.path.exists() and self._resume(trainer)
        if not ended:
            try:
                trainer.run()
            finally:  # or an error's line would follow on the bar's
                self.progress.bar.close()
        if rank() == 0:
            self.classifier.load_state_dict(self.best["weights"])
