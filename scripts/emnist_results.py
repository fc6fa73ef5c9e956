"""Adds finished F-EMNIST runs to the manual's table of evaluations, and redraws its figure."""

import argparse
from pathlib import Path

import pandas as pd

from sketch_agg.experiments.report import canvas, words
from sketch_agg.experiments.report.runs import FINISHED, WINDOW_ROUNDS, Run, read_runs

TABLE = Path(__file__).resolve().parents[1] / "docs" / "results" / "emnist.csv"
KEY = ["run", "seed"]


def evaluations(run: Run) -> pd.DataFrame:
    names = [name for name in ("mechanism", "compression_rate", "num_bits") if run.settings[name]]
    columns = {
        "run": words.name(run.settings, names),
        "seed": run.settings["seed"],
        "epsilon": run.facts["epsilon"] or run.facts["epsilon_models"],
        "bits_per_parameter": run.facts["bits_per_parameter"],
        "round": run.history["round"],
        "test_accuracy": run.history["test_accuracy"],
    }
    return pd.DataFrame(columns).dropna()


def draw(table: pd.DataFrame) -> None:
    figure, (axes,) = canvas.new_figure("F-EMNIST at z = 0.5 and n = 100, with seed 0")
    entries = []
    for index, (name, rows) in enumerate(table[table.seed == 0].groupby("run")):
        curve = 100 * rows.set_index("round").test_accuracy
        (line,) = axes.plot(curve, ms=3.5, markevery=(index, 4), **canvas.series_style(index))
        entries.append((line, f"{name}: {rows.bits_per_parameter.mean():.3g} bits per parameter"))
    axes.set(xlabel="Round", ylabel="Test accuracy (%)", xlim=(0, None), ylim=(55, None))
    canvas.add_legend(figure, entries)
    figure.savefig(TABLE.with_suffix(".png"), dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="one run, or a folder of runs")
    runs = [run for run in read_runs(parser.parse_args().folder).runs if run.status == FINISHED]
    table = pd.concat([*map(evaluations, runs), pd.read_csv(TABLE)])
    table = table.drop_duplicates([*KEY, "round"]).sort_values([*KEY, "round"])
    table.to_csv(TABLE, index=False, float_format="%.5g")
    with canvas.styled():
        draw(table)
    last = table[table["round"] > table["round"].max() - WINDOW_ROUNDS]
    print(last.drop(columns="round").groupby(KEY).mean().to_string())


if __name__ == "__main__":
    main()
