"""A training from its first step to its run folder, alone or under ``torchrun``."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import torch.distributed as dist
from monai.engines.trainer import SupervisedTrainer
from monai.handlers.lr_schedule_handler import LrScheduleHandler
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from adstage.data.views import Views, transform_of
from adstage.handlers.batch import AugmentBatch
from adstage.handlers.checkpoints import CHECKPOINT, Checkpoints
from adstage.handlers.evaluator import ScanEvaluator
from adstage.handlers.gradcam import GradCAM
from adstage.handlers.tracking import Tracker
from adstage.machine import rank
from adstage.model.store import Model
from adstage.networks.classifier import Classifier
from adstage.networks.loss import label_smoothing
from adstage.notes import Notes, say
from adstage.stats.scores import ScanScores, score
from adstage.workflow.config import RunningConfig
from adstage.workflow.job import job, running_engines
from adstage.workflow.output import OutputFolder
from adstage.workflow.pipelines import check_pipeline, flattened, training_only_notes
from adstage.workflow.results import Result
from adstage.workflow.settings import Settings

FittingStep = Callable[[Classifier, ScanScores], tuple[Classifier, ScanScores]]


def describe_training(
    *,
    config: RunningConfig,
    settings: Settings,
    model: Model,
    epochs: int,
    loader: DataLoader,
    prepare_batch: Any,
    inferer: Any,
    loss: Any,
    optimizer: Optimizer,
    handlers: Sequence[Any],
    validator: ScanEvaluator,
    seed: int,
    data_hash: str,
) -> dict[str, Any]:
    """A run's settings, for its report and MLflow, read from the parts that it really has."""
    recipe, transforms = model.recipe, flattened(transform_of(loader))
    parts = {
        "loss": [loss],
        "optimizer": [optimizer],
        "lr_scheduler": [handler.lr_scheduler for handler in handlers if isinstance(handler, LrScheduleHandler)],
        "transforms": [*recipe.transforms, *transforms[len(recipe.transforms) :]],
    }
    return settings.described() | {
        "recipe": str(recipe),
        "network": model.name,
        "network_options": model.network.arguments,
        "starting_weights": settings.starting_weights or "random",
        **{name: getattr(recipe, name) for name in ("tissue", "linear", "grading", "split")},
        "epochs": epochs,
        "batch_size": loader.batch_size,
        "learning_rate": optimizer.defaults.get("lr"),
        "weight_decay": optimizer.defaults.get("weight_decay"),
        "smoothing": label_smoothing(loss),
        "augment": asdict(prepare_batch.augment) if isinstance(prepare_batch, AugmentBatch) else "none",
        **{name: ", ".join(map(config.describe, own)) or "none" for name, own in parts.items()},
        "key_metric": validator.state.key_metric_name,
        "device": str(validator.state.device),
        "precision": "bfloat16" if getattr(inferer, "bfloat16", False) else "float32",
        "seed": seed,
        "data_hash": data_hash,
    }


def _announce(model: Model, parameters: Mapping[str, Any]) -> None:
    plan = "{network}, {epochs} epochs in batches of {batch_size}, on {device} in {precision}.".format(**parameters)
    say(f"Recipe: {model.recipe}.\n{plan}")


def run_training(
    *,
    config: RunningConfig,
    folder: OutputFolder,
    tracker: Tracker,
    notes: Notes,
    model: Model,
    trainer: SupervisedTrainer,
    checkpoints: Checkpoints,
    fitting: Sequence[FittingStep],
    fitted_on: Views,
    tested_on: Views,
    explain: GradCAM,
    write: Callable[[Classifier, ScanScores], Result],
) -> Result | None:
    """Every process trains. The first then fits the steps, tests the classifier that they give, and writes the run.

    From there on, views pass through the model's stored transforms and nothing else, as they will at inference.
    """
    recipe, is_first = model.recipe, rank() == 0
    random_transforms = config.built("train::random_transforms")
    with running_engines(config):
        check_pipeline("training", trainer.data_loader, recipe, random_transforms)
        notes.add(*training_only_notes(random_transforms, recipe))
        check_pipeline("validation", checkpoints.progress.validator.views_loader, recipe)
    if not notes.quiet:
        _announce(model, tracker.parameters)
    with job(folder, config, tracker, quiet=notes.quiet) if is_first else nullcontext():
        with running_engines(config):
            checkpoints.train(trainer)
        if dist.is_initialized():
            dist.destroy_process_group()
        if not is_first:
            return None
        if (epochs := len(checkpoints.progress.history)) < trainer.state.max_epochs:
            notes.add(f"A handler stopped the training after {epochs} of {trainer.state.max_epochs} epochs.")
        classifier = checkpoints.classifier
        scores = score(classifier, fitted_on.through(recipe.transform))
        for step in fitting:
            classifier, scores = step(classifier, scores)
        tested = score(classifier, tested_on.through(recipe.transform))
        explain(classifier, tested)
        result = write(classifier, tested)
    (folder.path / CHECKPOINT).unlink(missing_ok=True)
    folder.forget_absent()
    return result
