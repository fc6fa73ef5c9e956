"""The CSV files: a row for each run, for each mean over seeds, and for each round."""

import csv
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sketch_agg import files
from sketch_agg.experiments.report.compare import Result
from sketch_agg.experiments.report.runs import Run
from sketch_agg.experiments.sweep.labels import show
from sketch_agg.training import metrics

FORMAT_VERSION = 1
FILES = ("runs.csv", "means.csv", "rounds.csv")
_FACTS = (
    "noise_multiplier",
    "num_bits",
    "epsilon",
    "epsilon_models",
    "delta",
    "bits_per_parameter",
    "upload_bytes",
    "rounds",
)
# The settings whose names the summary uses for what really happened.
_RENAMED = {name: f"{name}_setting" for name in _FACTS}
_FORMULA_STARTS = ("=", "+", "-", "@")


def write_tables(folder: Path, runs: Sequence[Run], results: Sequence[Result]) -> None:
    names = list(dict.fromkeys(name for run in runs for name in run.settings))
    header = ["run", "status", "accuracy", "final_accuracy", *_FACTS, "reason"]
    header += [*(_RENAMED.get(name, name) for name in names), "format_version"]
    _write(folder / FILES[0], header, (_run_row(run, names) for run in runs))
    names.remove("seed")
    header = ["accuracy", "deviation", "finished", "wrapped", *_FACTS]
    header += [*(_RENAMED.get(name, name) for name in names), "format_version"]
    _write(folder / FILES[1], header, (_mean_row(result, names) for result in results))
    _write(folder / FILES[2], ["run", *metrics.COLUMNS], _round_rows(runs))


def _run_row(run: Run, names: list[str]) -> list[Any]:
    facts = map(run.facts.get, ("test_accuracy", *_FACTS, "reason"))
    settings = map(run.settings.get, names)
    return [run.name, run.status, run.accuracy, *facts, *settings, FORMAT_VERSION]


def _mean_row(result: Result, names: list[str]) -> list[Any]:
    accuracy = result.accuracy if result.accuracies else None
    counts = (len(result.accuracies), result.wrapped)
    facts = {key: result.most(key) for key in _FACTS}
    facts |= {"bits_per_parameter": result.bits_per_parameter, "upload_bytes": result.upload_bytes}
    settings = map(result.runs[0].settings.get, names)
    return [accuracy, result.deviation, *counts, *facts.values(), *settings, FORMAT_VERSION]


def _round_rows(runs: Sequence[Run]) -> Iterator[list[Any]]:
    for run in runs:
        for row in zip(*(run.history[name].tolist() for name in metrics.COLUMNS), strict=True):
            yield [run.name, *row]


def _write(path: Path, header: list[str], rows: Iterable[list[Any]]) -> None:
    with files.replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, header))
        writer.writerows(map(_cell, row) for row in rows)


def _cell(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
        return f"'{value}"  # Else a spreadsheet would run it.
    return show(value)
