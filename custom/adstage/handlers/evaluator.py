"""An evaluator whose outputs are scans, though its data loader gives views."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from monai.engines.evaluator import SupervisedEvaluator
from monai.engines.utils import IterationEvents, PrepareBatchExtraInput

from adstage.data.views import Sample, Views, plain
from adstage.handlers.conventions import adapt_monai_metrics, is_loss
from adstage.stats.scores import ScanScores, pooled


class ScanEvaluator(SupervisedEvaluator):
    """MONAI's evaluator with one iteration, which scores all of ``views`` and averages each scan's logits.

    Postprocessing, metrics and handlers get each scan's logits as ``pred``, its ``label`` and its name as ``scan``; and
    ``probabilities`` and ``class_number``, for metrics that postprocessing should not affect. The results come from
    ``scores``, which none of them can change. The other arguments are those of ``SupervisedEvaluator``.
    """

    def __init__(
        self,
        *,
        views: Views,
        val_data_loader: Iterable[Sample],
        key_val_metric: Mapping[str, Any] | None = None,
        additional_metrics: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self.views, self.scores = views, ScanScores(views, torch.zeros(0, len(views.classes)))
        self.views_loader = val_data_loader
        self.metrics = dict(key_val_metric or {})  # the first is the key metric
        for name, metric in (additional_metrics or {}).items():
            self.metrics.setdefault(name, metric)
        adapt_monai_metrics(self.metrics)
        if is_loss(next(iter(self.metrics.values()), None)):
            options.setdefault("metric_cmp_fn", operator.lt)
        options.setdefault("prepare_batch", PrepareBatchExtraInput("numeric"))
        super().__init__(val_data_loader=[val_data_loader], key_val_metric=self.metrics or None, **options)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        if len(self.views):
            super().run(global_epoch)

    def _logits(self, batch: Sample) -> torch.Tensor:
        image, _, inputs, named = self.prepare_batch(batch, self.state.device, self.non_blocking, **self.to_kwargs)
        return self.inferer(plain(image).float(), self.network, *map(plain, inputs), **named)

    def _iteration(self, engine: SupervisedEvaluator, batchdata: Any) -> Any:
        with self.mode(self.network), torch.autocast(self.state.device.type, enabled=self.amp, **self.amp_kwargs):
            self.scores = pooled(self.views, batchdata, self._logits)
        self.state.batch = {"scan": [item.scan.name for item in self.views.items], "label": self.views.labels.clone()}
        self.state.output = self.state.batch | {
            "pred": self.scores.logits.float(),
            "probabilities": torch.from_numpy(self.scores.probabilities),
            "class_number": self.views.labels.clone(),
        }
        self.fire_event(IterationEvents.FORWARD_COMPLETED)
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output
