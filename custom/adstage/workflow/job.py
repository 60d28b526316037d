"""What every job has around it: its folder, its MLflow run, its saved config and its errors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from adstage.data.prepared import Prepared
from adstage.errors import InputError, one_line, root_cause, some, user_error
from adstage.files import write_json
from adstage.handlers.evaluator import ScanEvaluator
from adstage.handlers.tracking import Tracker
from adstage.host import silenced
from adstage.model.recipe import Recipe
from adstage.notes import say
from adstage.stats.scores import ScanScores
from adstage.workflow.config import RunningConfig
from adstage.workflow.output import OutputFolder
from adstage.workflow.pipelines import check_pipeline


@contextmanager
def job(
    folder: OutputFolder, config: RunningConfig, tracker: Tracker | None, *, quiet: bool = False, identity: str = ""
) -> Iterator[None]:
    """Hold the folder for the block. A job with a tracker also has an MLflow run, and saves its config."""
    with folder.claimed(identity), ExitStack() as tracking:
        if tracker:
            tracking.enter_context(tracker.running())
        yield
        if tracker:
            write_json(folder.free_file("config", ".json"), config.resolved())
            tracker.log_files(folder, config.shareable())
    if not quiet and "report.html" in folder.own:
        say(f"Report: {folder.path / 'report.html'}")


@contextmanager
def running_engines(config: RunningConfig) -> Iterator[None]:
    """Where the user has changed parts of the engines, an error from inside them is one line that names those parts."""
    try:
        with silenced("ignite"):  # it repeats every error on its way out
            yield
    except Exception as error:
        if user_error(error) or not (parts := list(config.changed_parts)):
            raise
        cause = root_cause(error)
        raise InputError(
            f"The job failed with {type(cause).__name__}: {one_line(cause)[:300].rstrip('.')}. "
            f"Check the changes to {some(parts)}."
        ) from error


def run_evaluator[Written](
    *,
    config: RunningConfig,
    folder: OutputFolder,
    evaluator: ScanEvaluator,
    recipe: Recipe,
    write: Callable[[ScanScores], Written],
    tracker: Tracker | None = None,
    quiet: bool = False,
) -> Written:
    """Score the scans, and return what ``write`` makes of their scores."""
    with running_engines(config):
        check_pipeline("evaluator's", evaluator.views_loader, recipe, config.built("transforms"))
    with job(folder, config, tracker, quiet=quiet):
        with running_engines(config):
            evaluator.run()
        return write(evaluator.scores)


def fail_if_any_refused(items: Sequence[Prepared]) -> None:
    """After the good scans are finished, end with the others."""
    if refused := [f"{item.scan.name} ({item.status})" for item in items if item.status != "ok"]:
        raise InputError(f"{len(refused)} of {len(items)} scans could not be used: {some(refused)}.")
