"""Settings of the whole process that a job changes only while it runs, since the process may be a user's program."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def process_as_found() -> Iterator[None]:
    """A job seeds torch and may set its threads, MONAI adds to the import path, and torch to the environment."""
    threads, path = torch.get_num_threads(), list(sys.path)
    try:
        with environment_restored(), torch.random.fork_rng(range(torch.cuda.device_count())):
            yield
    finally:
        torch.set_num_threads(threads)
        sys.path[:] = path


@contextmanager
def environment_restored() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def silenced(name: str) -> Iterator[None]:
    """A library's logger says nothing in the block."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
