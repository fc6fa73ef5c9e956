"""metrics.csv: one row for each round. Imports no TensorFlow."""

import csv
from collections.abc import Mapping
from pathlib import Path

from sketch_agg import files

# Empty cells were not measured. An abandoned round has no survivors.
COLUMNS = (
    "round",
    "epsilon",
    "upload_bytes",
    "survivors",
    "clip_norm",
    "signal",
    "wrap_ratio",
    "test_accuracy",
    "test_loss",
)
Row = Mapping[str, float | None]


def read_rows(path: Path) -> list[dict[str, float | None]]:
    """The complete rows. A crash may have cut the last one short."""
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    return [
        {name: float(cell) if cell else None for name, cell in row.items()}
        for row in csv.DictReader(lines)
    ]


class MetricsFile:
    """Starts again after round `rounds`, as later rows were lost with their model."""

    def __init__(self, path: Path, rounds: int) -> None:
        self._path = path
        self.rows: list[Row] = [row for row in read_rows(path) if (row["round"] or 0) <= rounds]
        files.write_text(path, ",".join(COLUMNS) + "\n" + "".join(map(_line, self.rows)))

    def append(self, row: Row) -> None:
        self.rows.append(row)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(_line(row))


def _line(row: Row) -> str:
    cells = (row.get(name) for name in COLUMNS)
    return ",".join("" if cell is None else f"{cell:.10g}" for cell in cells) + "\n"
