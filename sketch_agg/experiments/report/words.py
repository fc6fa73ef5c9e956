"""How results are written, in figures and on the page alike."""

import decimal
from collections.abc import Iterable, Mapping
from typing import Any

from sketch_agg.experiments.report.compare import PRIVACY, Result
from sketch_agg.experiments.sweep.labels import label


def name(settings: Mapping[str, Any], names: Iterable[str]) -> str:
    """The label of those of `names` that `settings` has, leaving out an unset z or ε."""
    shown = [n for n in names if n in settings and (n not in PRIVACY or settings[n] is not None)]
    return label(settings, shown)


def accuracy(result: Result) -> str:
    if not result.accuracies:
        return "wraps around"
    spread = "" if result.deviation is None else f" ± {100 * result.deviation:.2f}"
    wrapped = f" ({result.wrapped} wrapped)" if result.wrapped else ""
    return f"{100 * result.accuracy:.2f}{spread}{wrapped}"


def epsilon(results: Iterable[Result]) -> str:
    """The largest ε of any of their runs. It is against the server unless it says otherwise."""
    results = list(results)
    for key, suffix in (("epsilon", ""), ("epsilon_models", " (server trusted)")):
        if spent := [value for result in results if (value := result.most(key)) is not None]:
            # Rounded up, so that the figure shown is still a bound.
            bound = decimal.Context(4, decimal.ROUND_CEILING).create_decimal(repr(max(spent)))
            return f"{float(bound):g}{suffix}"
    return "not private" if any(result.accuracies for result in results) else "unknown"


def privacy(results: list[Result]) -> str:
    """Such as "z = 0.5 (ε = 135.2)", for results that share z or the ε that chose it."""
    settings, spent = results[0].settings, epsilon(results)
    if settings["noise_multiplier"] is None:
        return name(settings, PRIVACY) + ("" if spent[-1].isdigit() else f" (spent: {spent})")
    return f"{name(settings, PRIVACY)} ({'ε = ' if spent[0].isdigit() else ''}{spent})"


def percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"
