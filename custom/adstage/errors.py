"""The errors that a user can act on, and how they reach the terminal."""

import errno
import io
import re
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType

# MONAI's words for a part of a config, other than ours, that it could not build. Its errors have no types of their own.
CONFIG_FAULT = re.compile(
    r"Failed to instantiate component '(?!adstage\.)(?P<part>[^']*)'|Cannot locate class|detected circular references"
)


class InputError(ValueError):
    """Something that the user gave cannot be used. The message is one line: the cause, then the fix."""


class ScanError(InputError):
    """One scan cannot be assessed. The message becomes its status; other scans go on."""


def _is_mistyped_expression(error: BaseException) -> bool:
    if isinstance(error, SyntaxError):
        return error.filename == "<unknown>"  # no source file
    return str(error).startswith("Failed to evaluate") and isinstance(error.__cause__, NameError | AttributeError)


def user_error(error: BaseException | None) -> InputError | OSError | None:
    """The cause worth showing, from inside the wrappers that MONAI puts around an error; None for a bug."""
    stock_part = None
    while error is not None:
        if isinstance(error, InputError | OSError):
            return error
        if fault := CONFIG_FAULT.match(str(error)):
            stock_part = InputError(f"{fault['part'] or 'The config'} cannot be built: {one_line(root_cause(error))}")
        elif _is_mistyped_expression(error):
            stock_part = InputError(f"An expression in the config is wrong: {one_line(root_cause(error))}.")
        error = error.__cause__
    return stock_part


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def one_line(error: BaseException) -> str:
    """An error's message on one line."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return " ".join(str(error).split()) or type(error).__name__


@contextmanager
def one_scan() -> Iterator[None]:
    """Whatever goes wrong in the block, short of a full disk, is a ScanError, so that the other scans go on."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise ScanError(f"it could not be processed ({type(error).__name__}: {one_line(error)[:200]})") from error


def some(names: list[str], most: int = 5) -> str:
    """A few names for a message, with a count of the rest."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def _show(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    if cause := user_error(error):
        print(f"adstage: {one_line(cause)}", file=sys.stderr)
    elif kind is not KeyboardInterrupt:
        sys.__excepthook__(kind, error, trace)


def own_process() -> None:
    """For a process that is ours alone: errors end in one line, and a polite kill unwinds like Ctrl-C."""
    sys.excepthook = _show
    warnings.filterwarnings("ignore", module="pydicom")  # a damaged file gets its own line, and these quote its header
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show must not end the job
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
