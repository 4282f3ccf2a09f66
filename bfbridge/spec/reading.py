"""Read text files, and CSV files as spreadsheets save them."""

import csv
import io
import itertools
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from bfbridge.errors import ModelError
from bfbridge.messages import listing, shorten
from bfbridge.spec.columns import Column
from bfbridge.spec.data import Dataset, header_key

MAX_CSV_MEGABYTES = 200
_HEADER_SEARCH_LINES = 30
_DELIMITERS = ",;\t|"
_SUMMARY = re.compile(r"(grand |sub ?)?totals?:?|sum:?|mean:?|average:?", re.IGNORECASE)


def read_text(path: Path, max_megabytes: int) -> str:
    try:
        if path.stat().st_size > max_megabytes * 10**6:
            raise ModelError(f"{path} is larger than the limit of {max_megabytes} MB.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel, 'CSV UTF-8').") from None


def read_csv(path: Path, wanted: Collection[str], needed: Collection[str], decimal: str | None) -> Dataset:
    """The file's columns. Its header is the first line that names the most of `wanted`, of which some are `needed`."""
    stream = io.StringIO(read_text(path, MAX_CSV_MEGABYTES))
    header_line, delimiter = _find_header(path, list(itertools.islice(stream, _HEADER_SEARCH_LINES)), wanted, needed)
    stream.seek(0)
    reader = csv.reader(
        itertools.islice(stream, header_line, None), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    cells: list[str] = []
    lines: list[int] = []
    try:
        header = [name.strip() for name in next(reader)]
        while not header[-1]:
            header.pop()
        width = len(header)
        for row in reader:
            if not "".join(row).strip():
                continue
            lines.append(header_line + reader.line_num)
            if "".join(row[width:]).strip():
                raise ModelError(
                    f"{path}, line {lines[-1]} has {len(row)} cells under {width} header(s): "
                    f"{shorten(delimiter.join(row))!r}. Quote any cell that holds {delimiter!r}, or add a header."
                )
            cells += row[:width] + [""] * (width - len(row))
    except csv.Error as error:
        start = lines[-1] + 1 if lines else header_line + 1
        raise ModelError(f"{path}, from line {start}: {error}. Look for a stray quotation mark.") from None

    if width == 1 and lines and (gaps := np.flatnonzero(np.diff(lines) > 1)).size:
        raise ModelError(
            f"{path}, line {lines[gaps[0]] + 1} is blank, which in a file of one column may be a missing value. "
            "Fill it in or delete the line."
        )
    mark = decimal or ("," if delimiter == ";" else ".")
    columns = [Column.from_text(cells[i::width], mark, certain=decimal is not None) for i in range(width)]
    for column, last in zip(columns, cells[-width:], strict=False):
        if len(lines) > 1 and _SUMMARY.fullmatch(last.strip()) and np.sum(column.cells == column.cells[-1]) == 1:
            raise ModelError(
                f"{path}, line {lines[-1]} looks like a summary ({last!r}). Delete it, or rename that cell."
            )
    return Dataset({}, tuple(zip(header, columns, strict=True)), str(path), np.array(lines))


def _find_header(path: Path, lines: list[str], wanted: Collection[str], needed: Collection[str]) -> tuple[int, str]:
    keys = set(map(header_key, wanted))

    def split(number: int, delimiter: str) -> list[str]:
        line = lines[number][: csv.field_size_limit()].replace("\0", "")
        return [cell for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) if cell.strip()]

    def score(candidate: tuple[int, str]) -> tuple[int, int, int]:
        cells = split(*candidate)
        return len(keys & set(map(header_key, cells))), -candidate[0] if len(cells) > 1 else -len(lines), len(cells)

    candidates = [c for c in itertools.product(range(len(lines)), _DELIMITERS) if split(*c)]
    if not candidates:
        raise ModelError(f"{path} is empty. It needs a header line and at least one row.")
    header_line, delimiter = max(candidates, key=score)
    if not score((header_line, delimiter))[0]:
        header_line = max(candidates, key=lambda candidate: len(split(*candidate)))[0]
        raise ModelError(
            f"{path} has no header line that names {listing(sorted(needed))}. Line {header_line + 1} is "
            f"{shorten(lines[header_line].strip())!r}. Add or rename the headers, or say under [data] which column "
            f'is meant, as in {min(needed, default="y")} = "your_column".'
        )
    for number in range(header_line):
        above = split(number, delimiter)
        if len(above) >= len(split(header_line, delimiter)) and any(re.fullmatch(r"[-+.,\d\s]+", c) for c in above):
            raise ModelError(f"{path}, line {number + 1} looks like data but is above the header. Move or delete it.")
    return header_line, delimiter
