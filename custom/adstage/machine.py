"""What this machine offers: device, precision, cores, and the other processes of a job."""

import ctypes
import os
import platform
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from adstage.errors import InputError
from adstage.host import environment_restored

if TYPE_CHECKING:
    from distributed import Client

MAX_SCAN_THREADS = 8  # each holds about 1.5 GB while it works on a raw head
_KEEPS_MEMORY = threading.Event()


def rank() -> int:
    """This process's place among those that ``torchrun`` started."""
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def join_processes() -> None:
    """Under ``torchrun``, meet the job's other processes."""
    if world_size() > 1 and not dist.is_initialized():
        dist.init_process_group()


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. Mapping each batch's tensors afresh takes a third of a whole-brain step.

    It cannot be undone, so it is only for a process that is ours alone.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)
        _KEEPS_MEMORY.set()


@contextmanager
def cluster(scheduler: str) -> Iterator[Client]:
    """A Dask client for an address, or for ``local``: one single-threaded process a core, on loopback."""
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("--scheduler needs Dask: install adstage with its [dask] extra.") from error
    if scheduler != "local":
        with Client(scheduler, set_as_default=False) as client:
            yield client
        return
    local = {"threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with environment_restored(), Client(**local, set_as_default=False) as client:  # Dask sets its workers' here
        client.run(keep_freed_memory)
        yield client


def parallel_map[Item, Result](
    work: Callable[[Item], Result], items: Sequence[Item], *, label: str, scheduler: str | None = None
) -> list[Result]:
    """``work`` on each item, in order, with a progress bar: on threads here, or on a Dask cluster."""
    bar: dict[str, Any] = {"desc": label, "total": len(items), "leave": False, "delay": 1, "mininterval": 0.5}
    if scheduler:
        with cluster(scheduler) as client:
            return [future.result() for future in tqdm(client.map(work, items, pure=False), **bar)]
    cores = torch.get_num_threads()
    threads = min(cores, len(items), MAX_SCAN_THREADS)
    if threads < 2:
        return [work(item) for item in tqdm(items, **bar)]
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(cores // threads,))
    try:
        return list(tqdm(pool.map(work, items), **bar))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)
        if _KEEPS_MEMORY.is_set():  # no other thread could reuse what the pool's have freed
            ctypes.CDLL(None).malloc_trim(0)
