"""What stock losses, metrics and handlers expect of an engine, so that an overlay need not arrange it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from inspect import signature
from typing import Any

import torch.nn.functional as F
from ignite.engine import Events
from ignite.metrics import Loss
from monai.engines.trainer import SupervisedTrainer
from monai.engines.utils import IterationEvents
from monai.handlers.confusion_matrix import ConfusionMatrix
from monai.handlers.earlystop_handler import EarlyStopHandler
from monai.handlers.ignite_metric import IgniteMetricHandler
from monai.handlers.lr_schedule_handler import LrScheduleHandler
from monai.handlers.roc_auc import ROCAUC
from torch import Tensor, nn
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from adstage.errors import InputError

NO_STEP_ARGUMENT = signature(LrScheduleHandler).parameters["step_transform"].default


def _update_in_monais_form(metric: IgniteMetricHandler, output: Sequence[Tensor]) -> None:
    pred, label = output
    if pred.dim() == 2:  # unless an output_transform has picked one class
        classes = pred.shape[1]
        are_probabilities = pred.min() >= 0 and (pred.sum(1) - 1).abs().max() < 1e-5
        if label.dim() == 1:
            label = F.one_hot(label.long(), classes).to(pred)
        if isinstance(metric, ConfusionMatrix):
            pred = F.one_hot(pred.argmax(1), classes).to(pred)
        elif isinstance(metric, ROCAUC) and not are_probabilities:
            pred = pred.softmax(1)
    type(metric).update(metric, (pred, label))


def adapt_monai_metrics(metrics: Mapping[str, Any]) -> None:
    """Engines give logits and class numbers, as ignite's metrics need.

    MONAI's need one-hot labels, and decisions or probabilities. They get those, unless postprocessing has made them.
    """
    for metric in metrics.values():
        if isinstance(metric, IgniteMetricHandler):
            metric.update = partial(_update_in_monais_form, metric)  # type: ignore[method-assign]


def is_loss(metric: object) -> bool:
    """Whether lower is better."""
    return isinstance(metric, Loss) or (isinstance(metric, IgniteMetricHandler) and metric.loss_fn is not None)


class StockConventions:
    """A trainer's loss gets class shares, and all that follows it gets class numbers.

    An ``EarlyStopHandler`` is given the trainer, ``OneCycleLR`` its pace, and ``ReduceLROnPlateau`` what to watch.

    Args:
        metrics: the trainer's.
        handlers: of the trainer and its validator.
    """

    def __init__(self, *, metrics: Mapping[str, Any] | None, handlers: Sequence[Any], validator: Any) -> None:
        self.metrics, self.handlers, self.validator = metrics or {}, handlers, validator

    def attach(self, engine: SupervisedTrainer) -> None:
        adapt_monai_metrics(self.metrics)
        for handler in self.handlers:
            if isinstance(handler, EarlyStopHandler):
                handler.set_trainer(engine)
        steppers = [handler for handler in self.handlers if isinstance(handler, LrScheduleHandler)]
        if len({id(handler.lr_scheduler) for handler in steppers}) < len(steppers):
            raise InputError("train::handlers already steps lr_scheduler. Leave out the overlay's LrScheduleHandler.")
        for handler in steppers:
            schedule = handler.lr_scheduler
            if isinstance(schedule, OneCycleLR):
                handler.epoch_level = schedule.total_steps <= engine.state.max_epochs
            if isinstance(schedule, ReduceLROnPlateau) and handler.step_transform is NO_STEP_ARGUMENT:
                handler.step_transform = partial(self._watched, schedule)
        engine.add_event_handler(Events.STARTED, self._targets_are_one_hot)
        engine.add_event_handler(IterationEvents.LOSS_COMPLETED, self._label_by_number)

    def _watched(self, schedule: ReduceLROnPlateau, _trainer: SupervisedTrainer) -> float:
        """The latest validation loss, or the key metric if the schedule looks for a maximum."""
        state = self.validator.state
        if not state.metrics:
            return schedule.mode_worse
        return state.metrics[state.key_metric_name] if schedule.mode == "max" else self.validator.scores.loss

    @staticmethod
    def _targets_are_one_hot(engine: SupervisedTrainer) -> None:
        loss = engine.loss_function
        parts: Iterable[Any] = loss.modules() if isinstance(loss, nn.Module) else ()
        for part in parts:
            if getattr(part, "to_onehot_y", False):
                part.to_onehot_y = False

    @staticmethod
    def _label_by_number(engine: SupervisedTrainer) -> None:
        if (label := engine.state.output["label"]).dim() == 2:
            engine.state.output["label"] = label.argmax(1)
