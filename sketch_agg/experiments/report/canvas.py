"""The look that all figures share, and their files."""

import contextlib
import dataclasses
import itertools
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sketch_agg import files

# Okabe and Ito's, which people with colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
FORMATS = ("png", "pdf")
_MARKERS = "osD^vP<>h"
_WIDTH_INCHES = 5.6
_LEGEND_CHARACTERS = 64
_STYLE: dict[Any, Any] = {
    "font.size": 10.5,
    "axes.titlesize": 10.5,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "legend.fontsize": 9.5,
    "legend.frameon": False,
    "lines.markersize": 5,
    "pdf.fonttype": 42,
    "savefig.dpi": 180,
    # Labels hold users' text, in which $ is a dollar sign.
    "text.parse_math": False,
    "text.usetex": False,
}


@dataclasses.dataclass(frozen=True)
class Drawing:
    figure: Figure
    findings: list[str]  # Sentences to put under it.


@contextlib.contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The page repeats that text.
        yield


def new_figure(title: str, strips: int = 0) -> tuple[Figure, list[Axes]]:
    """One panel, with `strips` lower ones under it that share its x axis."""
    figure = Figure(figsize=(_WIDTH_INCHES, 3.5 + 1.4 * strips), layout="constrained")
    heights = [2] + [1] * strips
    axes = list(
        figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights).flat
    )
    axes[0].set_title(textwrap.fill(title, 60, max_lines=3), loc="left")
    return figure, axes


def series_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def log_axis(axes: Axes, ticks: Sequence[float] = ()) -> None:
    """A logarithmic x axis in plain numbers, with `ticks` if they fit."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    gaps = [after / before for before, after in itertools.pairwise(ticks)]
    if gaps and min(gaps) > (high / low) ** (1 / 14):
        axes.xaxis.set_major_locator(ticker.FixedLocator(ticks))
    else:
        axes.xaxis.set_major_locator(
            ticker.LogLocator(subs=(1, 3) if high > 50 * low else (1, 2, 5))
        )
    axes.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axes.xaxis.set_minor_locator(ticker.NullLocator())


def add_legend(figure: Figure, entries: Sequence[tuple[Any, str]]) -> None:
    """Below the axes, where it hides no data. The figure grows to hold it."""
    labels = [textwrap.fill(text, _LEGEND_CHARACTERS, max_lines=3) for _, text in entries]
    columns = max(1, min(4, (_LEGEND_CHARACTERS + 8) // (max(map(len, labels)) + 7)))
    lines = sum(text.count("\n") + 1 for text in labels)
    figure.set_figheight(figure.get_figheight() + 0.22 * -(-lines // columns))
    handles = [handle for handle, _ in entries]
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, columnspacing=1.2)


def save(figure: Figure, folder: Path, stem: str) -> None:
    for suffix in FORMATS:
        with files.replacing(folder / f"{stem}.{suffix}") as draft:
            figure.savefig(draft, format=suffix)
        figure.set_layout_engine("none")  # The layout is found, and takes half of the time.
