"""The one reader of users' tables: CSV, TSV and xlsx as people save them."""

import csv
import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import pandas as pd
from bs4 import UnicodeDammit

from adstage.errors import InputError
from adstage.files import FORMULA

MAX_ROWS, MAX_MATRIX_ROWS, MAX_BYTES = 500_000, 10_000, 300_000_000
TITLE_ROWS = 30
MISSING = frozenset(("", "na", "n/a", "#n/a", "nan", "null", ".", "-", "?"))
TABLES = (".csv", ".tsv", ".txt", ".xlsx")


def is_table(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(TABLES)


def key(name: str) -> str:
    """A column's name without regard to letter case or punctuation."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


@dataclass(frozen=True)
class Table:
    """Cells as stripped text, indexed by the row number that a spreadsheet shows, with ``key`` as column names."""

    path: Path
    cells: pd.DataFrame

    def __contains__(self, column: str) -> bool:
        return column in self.cells

    def fault(self, row: Any, problem: str) -> InputError:
        return InputError(f"{self.path.name}, row {row}: {problem}")

    def require(self, *columns: str) -> None:
        if absent := [column for column in columns if column not in self]:
            raise InputError(f"{self.path.name} has no column {absent[0]!r}; it has {', '.join(self.cells)[:200]}.")

    def text(self, *names: str) -> pd.Series:
        """The first of these columns that the table has, with every spelling of "missing" as empty text."""
        column = next((self.cells[name] for name in names if name in self), pd.Series("", self.cells.index, dtype=str))
        return column.mask(column.str.lower().isin(MISSING), "")

    def numbers(self, *names: str) -> pd.Series:
        """Numbers with a decimal point or comma; NaN where missing."""
        text = self.text(*names).str.normalize("NFKC").str.replace("\u2212", "-")
        if key(str(text.name)).startswith("age"):  # BIDS hides great ages as 89+, and others as >89
            text = text.str.replace(r"^(?:>=? ?(89|90)|(89|90) ?\+)$", r"\1\2", regex=True)
        doubtful = text.str.fullmatch(r"-?[1-9]\d{0,2},\d{3}")
        if doubtful.any() and not (text.str.contains(",") & ~doubtful).any():
            row = doubtful.idxmax()
            raise self.fault(row, f"the comma in {text.name} {text[row]} may mark decimals or thousands. Use a point.")
        values = pd.to_numeric(text.str.replace(",", "."), errors="coerce").astype(float)
        if (wrong := (text != "") & ~(values.abs() < float("inf"))).any():
            row = wrong.idxmax()
            raise self.fault(row, f"{text.name} is {text[row]!r}, not a number. Correct it or leave the cell empty.")
        return values

    def dates(self, *names: str, month_first: bool = False) -> pd.Series:
        """Dates in any common spelling; NaT where missing. Day and month must be told apart by the column itself."""
        text = self.text(*names)
        parts = text.str.extract(r"^(\d{1,2})([/.-])(\d{1,2})[/.-]\d{2,4}\b").dropna()
        first, second = parts[0].astype(int), parts[2].astype(int)
        day_first = bool((first > 12).any() or (len(parts) and (parts[1] == ".").all()))
        if day_first and (second > 12).any():
            raise self.fault((second > 12).idxmax(), f"{text.name} mixes day-first and month-first dates.")
        if not (day_first or month_first or (second > 12).any()) and (first != second).any():
            row = (first != second).idxmax()
            raise self.fault(row, f"{text.name} {text[row]} may be day or month first. Write it as YYYY-MM-DD.")
        serial = text.str.fullmatch(r"[2-6]\d{4}(\.\d+)?")  # a spreadsheet's day count
        dates = pd.to_datetime(text.mask(serial, ""), format="mixed", errors="coerce", utc=True).dt.tz_localize(None)
        if day_first:
            dates[parts.index] = pd.to_datetime(text[parts.index], format="mixed", dayfirst=True, errors="coerce")
        if serial.any():
            dates[serial] = pd.to_datetime(text[serial].astype(float).floordiv(1), unit="D", origin="1899-12-30")
        if (wrong := (text != "") & ~dates.dt.year.between(1900, 2200)).any():
            row = wrong.idxmax()
            raise self.fault(row, f"{text.name} is {text[row]!r}, not a date. Write it as YYYY-MM-DD.")
        return dates.dt.normalize()


def _cell_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, int) and re.fullmatch("0+", cell.number_format):  # an id shown with leading zeros
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else str(value).removesuffix(" 00:00:00")


def _too_large(path: Path) -> InputError:
    return InputError(f"{path.name} is over the limit of {MAX_BYTES // 10**6} MB for a table.")


def read_content(path: Path) -> bytes:
    """A table's bytes, unzipped if it is a .gz, and never more than the limit."""
    if not path.is_file():
        raise InputError(f"{path} does not exist." if not path.exists() else f"{path} is a folder, not a table.")
    if path.stat().st_size > MAX_BYTES:
        raise _too_large(path)
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path.name} is truncated or damaged.") from error
    if len(content) > MAX_BYTES:
        raise _too_large(path)
    return content


def _readings(path: Path, most_rows: int) -> Iterator[Iterator[list[str]]]:
    """The ways in which a file could be rows: each sheet of a workbook, or each delimiter of a text."""
    content = read_content(path)
    if path.suffix.lower() == ".xlsx":
        import openpyxl

        if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist()) > MAX_BYTES:
            raise _too_large(path)
        for sheet in openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True):
            yield ([_cell_text(cell) for cell in row] for row in sheet.iter_rows())
        return
    if content.count(b"\n") > 2 * most_rows + TITLE_ROWS:  # some programs leave an empty line after each row
        raise InputError(f"{path.name} is over the limit of {most_rows:,} rows.")
    text = UnicodeDammit(content, user_encodings=["utf-8", "gb2312", "cp1252"]).unicode_markup
    for delimiter in ",;\t| ":
        yield csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)


def _plain(cell: str) -> str:
    cell = cell.strip()
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell, 1) else cell


def _numbers_in(row: list[str]) -> int:
    return sum(bool(re.fullmatch(r"[-+\u2212]?\d*[.,]?\d+([eE][-+]?\d+)?", cell)) for cell in row)


def read_matrix(path: Path) -> pd.DataFrame:
    """A table of numbers, split in the way that gives the most of them. The row above the numbers names the columns."""
    readings = [[[cell.strip() for cell in row] for row in rows] for rows in _readings(path, MAX_MATRIX_ROWS)]
    rows = max(readings, key=lambda rows: min(map(_numbers_in, [row for row in rows if any(row)][-3:]), default=0))
    cells = pd.DataFrame(zip(*zip_longest(*rows, fillvalue=""), strict=True), dtype=str)
    cells = cells.loc[(cells != "").any(axis=1), (cells != "").any()]
    start = next((n for n, row in enumerate(cells.values.tolist()) if 2 * _numbers_in(row) > len(row)), None)
    if start is None:
        raise InputError(f"{path.name} holds no table of numbers.")
    if cells.iloc[start, 1:].str.isdigit().all() and cells.iloc[start, 1:].astype(int).diff().min() >= 1:
        start += 1  # columns named by their numbers
    body, names = cells.iloc[start:], cells.iloc[start - 1].map(key) if start else None
    places = [f"{row + 1}, column {column + 1}" for row in body.index.tolist() for column in body.columns.tolist()]
    values = Table(path, pd.DataFrame({"the value": body.to_numpy().ravel()}, places, dtype=str)).numbers("the value")
    return pd.DataFrame(values.to_numpy().reshape(body.shape), columns=names)


def _swallows_rows(cell: str, columns: int) -> bool:
    """Whether a cell holds whole rows, as it does after a quote that is never closed."""
    return any(line.count(mark) >= max(columns - 1, 1) for line in cell.splitlines()[1:] for mark in ",;\t|")


def _records(path: Path, known: Collection[str]) -> tuple[list[str], dict[int, list[str]]]:
    """The columns' names, and each row's cells by its number."""
    try:
        options = [(list(islice(rows, TITLE_ROWS)), rows) for rows in _readings(path, MAX_ROWS)]
        headers = [
            (len({key(cell) for cell in row}.intersection(known)), -line, -option)
            for option, (top, _) in enumerate(options)
            for line, row in enumerate(top)
        ]
        matches, line, option = (abs(part) for part in max(headers, default=(0, 0, 0)))
        if not matches:
            raise InputError(f"{path.name} has no header row with columns such as {', '.join(list(known)[:3])}.")
        top, rest = options[option]
        rows = top[line + 1 :] + list(islice(rest, MAX_ROWS + 1))
    except csv.Error as error:
        raise InputError(f"{path.name} is not a readable table, or has a quote that is never closed.") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, SyntaxError) as error:
        raise InputError(f"{path.name} is not a readable table. Save it as CSV or xlsx.") from error
    if len(rows) > MAX_ROWS:
        raise InputError(f"{path.name} is over the limit of {MAX_ROWS:,} rows.")

    names = [key(cell) for cell in top[line]]
    if twice := [name for name in known if names.count(name) > 1]:
        raise InputError(f"{path.name} has two columns named {twice[0]!r}. Remove or rename one.")
    records = {}
    for number, row in enumerate(rows, line + 2):
        cells = [_plain(cell) for cell in row]
        if path.suffix.lower() != ".xlsx" and any(not c.isprintable() and _swallows_rows(c, len(names)) for c in cells):
            raise InputError(f'{path.name}, row {number}: a quote (") is never closed, so later rows are lost in it.')
        if any(cells[len(names) :]):
            raise InputError(f"{path.name}, row {number}: it has more cells than the header. Quote text with commas.")
        if any(cells) and row != top[line]:
            records[number] = cells[: len(names)] + [""] * (len(names) - len(cells))
    return [f"{name}_{place}" if name and name in names[:place] else name for place, name in enumerate(names)], records


def read_table(path: Path, known: Collection[str]) -> Table:
    """Read a table whose header is the early row that names most of the ``known`` columns."""
    names, records = _records(path, known)
    frame = pd.DataFrame(list(records.values()), list(records), names, dtype=str)
    return Table(path, frame.loc[:, frame.columns != ""])


def _frame_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():  # pandas makes floats of whole numbers beside a gap
        return str(int(value))
    return _plain(str(value).removesuffix(" 00:00:00"))


def frame_as_table(frame: pd.DataFrame) -> Table:
    """A DataFrame as if it were a file in the working directory. Rows count from 0, and a named index is a column."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named).reset_index(drop=True)
    names = [key(str(name)) for name in frame.columns]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"The DataFrame has two columns named {twice[0]!r}. Remove or rename one.")
    if len(frame) > MAX_ROWS:
        raise InputError(f"The DataFrame is over the limit of {MAX_ROWS:,} rows.")
    cells = frame.astype(object).map(_frame_text, na_action="ignore").astype(object).fillna("").astype(str)
    return Table(Path.cwd() / "DataFrame", cells[(cells != "").any(axis=1)].set_axis(names, axis=1))


def read_tables(paths: Mapping[str, Path], known: Collection[str], *, column: str, name: Path) -> Table:
    """Many small tables as one, called ``name``. ``column`` holds the key of each row's file."""
    rows = {}
    for owner, path in paths.items():
        names, records = _records(path, known)
        for number, cells in records.items():
            rows[f"{number} of {path.name}"] = dict(zip(names, cells, strict=True)) | {column: owner}
    return Table(
        name, pd.DataFrame(list(rows.values()), list(rows), dtype=str).fillna("").drop(columns="", errors="ignore")
    )
