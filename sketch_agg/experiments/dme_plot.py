"""Draws measured against predicted error."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure


def plot_errors(table: pd.DataFrame, varied: list[str], path: Path) -> None:
    """The varied setting with the most values goes across, and the others tell lines apart."""
    numeric = [name for name in varied if name != "mechanism"] or ["mechanism"]
    across = max(numeric, key=lambda name: table[name].nunique())
    others = [name for name in varied if name != across]
    figure = Figure((8, 4.5), layout="constrained")
    axes = figure.subplots()
    for key, rows in table.groupby(others) if others else [((), table)]:
        rows = rows.sort_values(across)
        label = ", ".join(f"{name}={value}" for name, value in zip(others, key, strict=True))
        (line,) = axes.plot(rows[across], rows.predicted_error, "_-", label=label or "predicted")
        bars = rows.standard_error.fillna(0)
        axes.errorbar(rows[across], rows.measured_error, bars, fmt="o", color=line.get_color())
    if across not in ("mechanism", "num_bits") and table[across].min() > 0:
        axes.set_xscale("log")
    if table.measured_error.min() > 0:
        axes.set_yscale("log")
    axes.set(xlabel=across, ylabel="squared error / c²", title="Measured (dots), predicted (lines)")
    axes.legend(fontsize="small")
    figure.savefig(path, dpi=130)
