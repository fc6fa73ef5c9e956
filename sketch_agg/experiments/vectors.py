"""Clients' vectors for mean estimation: generated on demand, or read from a file."""

import csv
import itertools
import math
from pathlib import Path

import numpy as np

from sketch_agg.errors import DataError
from sketch_agg_tasks.lines import read_lines
from sketch_agg_tasks.tables import client_column


class Generated:
    """Unit vectors in opposite pairs around `mean`, which is thus their exact mean."""

    def __init__(self, clients: int, size: int, norm: float, nonzeros: int | None, seed: int):
        rng = np.random.default_rng(seed)
        self.shape = (clients, size)
        self._direction = rng.standard_normal(size, np.float32)
        if nonzeros and nonzeros < size:
            self._direction = np.sign(self._direction) * (rng.permutation(size) < nonzeros)
        self._direction /= math.sqrt(np.square(self._direction).sum(dtype=float))
        self.mean = self._direction * np.float32(norm)
        self._spread = math.sqrt(1 - norm**2) if size > 1 else 0.0
        self._pool = rng.standard_normal(size + clients, np.float32)

    def __getitem__(self, client: int) -> np.ndarray:
        clients, size = self.shape
        if self._spread == 0 or client >= clients - clients % 2:
            return self.mean
        offset = self._pool[client // 2 :][:size]
        offset = offset - (offset * self._direction).sum() * self._direction
        offset *= (-1) ** client * self._spread / math.sqrt(np.square(offset).sum())
        return self.mean + offset


def read_vectors(path: Path) -> np.ndarray:
    """A row for each client, from a .npy file, which stays on disk, or from delimited text."""
    rows = _read_array(path) if path.suffix.lower() == ".npy" else _read_text(path)
    for number, row in enumerate(rows, 1):
        if not np.abs(row).max() <= np.finfo(np.float32).max:
            raise DataError(f"{path}: vector {number} is not finite. Fill it in, or remove it.")
    return rows


def _read_array(path: Path) -> np.ndarray:
    try:
        rows = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError):
        raise DataError(f"{path} is not a whole array of numbers. Use numpy.save.") from None
    if rows.ndim != 2 or rows.size == 0 or rows.dtype.kind not in "biuf":
        raise DataError(f"{path} is {rows.dtype} {rows.shape}. Save numbers as [clients, values].")
    return rows


def _read_text(path: Path) -> np.ndarray:
    def lines() -> "itertools.filterfalse[tuple[int, str]]":
        numbered = enumerate(read_lines(path), 1)
        return itertools.filterfalse(lambda x: x[1].strip(' \t\n,;|"')[:1] in ("", "#"), numbered)

    head = [line for _, line in itertools.islice(lines(), 30)] or [""]
    separator = next((mark for mark in "\t;|," if mark in head[-1]), " ")
    csv.field_size_limit(max(csv.field_size_limit(), 2**24))
    header: list[str] = []
    rows: list[np.ndarray] = []
    seen: set[str] = set()
    ids: list[int] = []
    for number, line in lines():
        place = f"{path}, line {number}"
        cells = next(csv.reader([line.rstrip()], delimiter=separator, skipinitialspace=True))
        while cells and not cells[-1].strip():
            cells.pop()
        counts = cells[1:] if cells[:1] == [""] else cells
        numbered = number == 1 and len(counts) > 1 and counts == list(map(str, range(len(counts))))
        if numbered and counts is cells:
            raise DataError(f"{place} may be column numbers. Remove it, or write 0 as 0.0.")
        if not rows and (numbered or all(_number(cell, separator) is None for cell in cells)):
            header = cells  # The last line of words above the numbers.
            unnamed = [i for i, name in enumerate(cells) if name.strip().lower() in ("", "id")]
            ids = client_column().matches(cells) + unnamed
            continue
        if cells == header:
            continue
        width = len(rows[0]) + len(ids) if rows else max(len(cells), len(header), len(ids) + 1)
        if len(cells) != width:
            raise DataError(f"{place} has {len(cells)} cells, not {width}. Fill it in.")
        if ids:
            if (client := cells[ids[0]].strip()) in seen:
                raise DataError(f"{place} repeats a client. ε holds for one row each: merge them.")
            seen.add(client)
        values = [_number(cell, separator) for i, cell in enumerate(cells) if i not in ids]
        if None in values:
            raise DataError(
                f"{place}: value {values.index(None) + 1} is not a plain number such as 1234.5. "
                "Mend it, or head a column of ids client_id."
            )
        rows.append(np.array(values))
    if not rows:
        raise DataError(f"{path} has no rows of numbers. Write one for each client.")
    return np.stack(rows)


def _number(cell: str, separator: str) -> float | None:
    try:
        return float(cell.replace(",", ".") if separator == ";" else cell)
    except ValueError:
        return None
