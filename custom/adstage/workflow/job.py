"""Running a config's steps as one job, alone or under ``torchrun``."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from adstage.errors import InputError, some
from adstage.handlers.tracking import Tracker
from adstage.handlers.training import CHECKPOINT
from adstage.machine import rank, world_size
from adstage.model.prepared import Prepared
from adstage.notes import say
from adstage.workflow.output import OutputFolder


def replicated(network: torch.nn.Module, device: torch.device | str) -> torch.nn.Module:
    """Under ``torchrun``, the network with its gradients averaged over the processes."""
    if world_size() == 1:
        return network
    if not dist.is_initialized():
        dist.init_process_group("nccl" if torch.device(device).type == "cuda" else "gloo")
    return DistributedDataParallel(network, find_unused_parameters=True)


def run_job(
    folder: OutputFolder,
    steps: Sequence[Callable[[], Any]],
    together: Callable[[], Any] | None = None,
    tracker: Tracker | None = None,
    quiet: bool = False,
) -> None:
    """Every process runs ``together``; then the first, which holds the folder and the MLflow run, does the steps."""
    first = rank() == 0
    with folder.claimed() if first else nullcontext(), tracker.running() if tracker and first else nullcontext():
        if together is not None:
            together()
        if dist.is_initialized():
            dist.destroy_process_group()
        if not first:
            return
        for step in steps:
            step()
        if tracker:
            tracker.log_files(folder)
    if CHECKPOINT in folder.own:
        (folder.path / CHECKPOINT).unlink()
        folder.forget_absent()
    if not quiet:
        say(f"Report: {folder.path / 'report.html'}")


def fail_if_any_refused(items: Sequence[Prepared]) -> None:
    """After the good scans are finished, end with the others."""
    if refused := [f"{item.scan.name} ({item.status})" for item in items if item.status != "ok"]:
        raise InputError(f"{len(refused)} of {len(items)} scans could not be used: {some(refused)}.")
