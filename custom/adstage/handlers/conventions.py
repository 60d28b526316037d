"""What stock losses, metrics and handlers expect of an engine, so that an overlay need not arrange it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import signature
from typing import Any

import torch.nn.functional as F
from ignite.engine import Events
from monai.engines.trainer import SupervisedTrainer
from monai.engines.utils import IterationEvents
from monai.handlers.confusion_matrix import ConfusionMatrix
from monai.handlers.earlystop_handler import EarlyStopHandler
from monai.handlers.ignite_metric import IgniteMetricHandler
from monai.handlers.lr_schedule_handler import LrScheduleHandler
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

NO_STEP_ARGUMENT = signature(LrScheduleHandler).parameters["step_transform"].default


def _update_with_one_hot(update: Callable[..., None], decisions: bool, output: Sequence[Tensor]) -> None:
    pred, label = output
    if pred.dim() == 2 and label.dim() == 1:
        label = F.one_hot(label.long(), pred.shape[1]).to(pred)
        if decisions:
            pred = F.one_hot(pred.argmax(1), pred.shape[1]).to(pred)
    update((pred, label))


def with_expected_labels(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Labels are class numbers, as ignite's metrics need. MONAI's get them one-hot, unless postprocessing did that."""
    for metric in metrics.values():
        if isinstance(metric, IgniteMetricHandler):
            metric.update = partial(_update_with_one_hot, metric.update, isinstance(metric, ConfusionMatrix))  # type: ignore[method-assign]
    return dict(metrics)


class StockConventions:
    """A trainer's loss gets class shares, and all that follows it gets class numbers.

    An ``EarlyStopHandler`` is given the trainer, and ``ReduceLROnPlateau`` what it should watch.

    Args:
        metrics: the trainer's.
        handlers: of the trainer and its validator.
    """

    def __init__(self, *, metrics: Mapping[str, Any] | None, handlers: Sequence[Any], validator: Any) -> None:
        self.metrics, self.handlers, self.validator = metrics or {}, handlers, validator

    def attach(self, engine: SupervisedTrainer) -> None:
        with_expected_labels(self.metrics)
        for handler in self.handlers:
            if isinstance(handler, EarlyStopHandler):
                handler.set_trainer(engine)
            schedule = handler.lr_scheduler if isinstance(handler, LrScheduleHandler) else None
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
        loss: Any = engine.loss_function
        if getattr(loss, "to_onehot_y", False):
            loss.to_onehot_y = False

    @staticmethod
    def _label_by_number(engine: SupervisedTrainer) -> None:
        if (label := engine.state.output["label"]).dim() == 2:
            engine.state.output["label"] = label.argmax(1)
