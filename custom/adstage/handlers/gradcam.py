"""Grad-CAM for the scans that an evaluator has scored."""

from collections.abc import Callable
from itertools import zip_longest

import numpy as np
from ignite.engine import Events
from tqdm import tqdm

from adstage.data.prepared import Prepared
from adstage.data.views import Sample
from adstage.errors import ScanError, one_line, one_scan
from adstage.explain.gradcam import Explanation, explain_scan
from adstage.handlers.evaluator import ScanEvaluator
from adstage.networks.classifier import Classifier
from adstage.notes import say
from adstage.stats.scores import ScanScores


class GradCAM:
    """Explains up to ``most`` scans, taken from each class in turn, to ``writer``.

    Args:
        transform: what the views passed through when they were scored.
    """

    def __init__(
        self,
        *,
        writer: Callable[[Prepared, np.ndarray, Explanation], None],
        transform: Callable[[Sample], Sample],
        most: int | None = None,
    ) -> None:
        self.writer, self.transform, self.most = writer, transform, most

    def attach(self, engine: ScanEvaluator) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: self(engine.network, engine.scores))  # type: ignore[arg-type]

    def __call__(self, classifier: Classifier, scores: ScanScores) -> None:
        views, probabilities = scores.views.through(self.transform), scores.probabilities
        by_class = [(views.labels == label).nonzero()[:, 0].tolist() for label in views.labels.unique()]
        order = [scan for turn in zip_longest(*by_class) for scan in turn if scan is not None][: self.most]
        for scan in tqdm(order, desc="Explaining", leave=False, delay=1):
            item, target = views.items[scan], int(probabilities[scan].argmax())
            try:
                with one_scan():
                    self.writer(item, probabilities[scan], explain_scan(classifier, views, scan, target))
            except ScanError as error:
                item.warnings.append(f"no map or page: {one_line(error)}")
                say(f"{item.scan.name}: {item.warnings[-1]}.")
