"""Metrics of a ScanEvaluator that MONAI lacks."""

import math

import numpy as np
from ignite.engine import Events

from adstage.handlers.evaluator import ScanEvaluator

LOSS_SPREAD = 0.3  # between scans, of the change in loss from one epoch to another


class LogLikelihood:
    """Minus the cross-entropy in which each class counts equally, so that higher is better, as MONAI assumes.

    Unlike AUC it is defined on any validation people. ``chance`` is how far it varies between epochs by luck alone.
    """

    chance = 0.0

    def attach(self, engine: ScanEvaluator, name: str) -> None:
        self.chance = LOSS_SPREAD / math.sqrt(len(engine.views.items))
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._compute, name)

    @staticmethod
    def _compute(engine: ScanEvaluator, name: str) -> None:
        engine.state.metrics[name] = -engine.scores.loss


class ConfusionMatrix:
    """The K x K counts of scans, as ``{"0_as_1": n, ...}`` by class number, a form that every logger takes.

    MONAI's metric of this name pools each class against the rest, and gives no matrix.
    """

    def attach(self, engine: ScanEvaluator, name: str) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._compute, name)

    @staticmethod
    def _compute(engine: ScanEvaluator, name: str) -> None:
        counts = np.ndenumerate(engine.scores.scored().confusion_matrix())
        engine.state.metrics[name] = {f"{true}_as_{called}": int(count) for (true, called), count in counts}
