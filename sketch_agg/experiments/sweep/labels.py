"""Names a run by the settings that set it apart from others."""

from collections.abc import Iterable, Mapping
from typing import Any

SYMBOLS = {
    "noise_multiplier": "z",
    "epsilon": "ε",
    "clients_per_round": "n",
    "compression_rate": "r",
    "num_bits": "b",
}


def show(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.10g}"
    return "unset" if value is None else str(value)


def label(settings: Mapping[str, Any], names: Iterable[str] | None = None) -> str:
    """Such as "z = 0.5, r = 50, seed = 1"."""
    wanted = list(settings if names is None else names)
    ordered = [name for name in SYMBOLS if name in wanted] + [n for n in wanted if n not in SYMBOLS]
    return ", ".join(f"{SYMBOLS.get(name, name)} = {show(settings[name])}" for name in ordered)


def varying(settings: Iterable[Mapping[str, Any]]) -> list[str]:
    """The names that have more than one value."""
    values: dict[str, set[Any]] = {}
    for each in settings:
        for name, value in each.items():
            values.setdefault(name, set()).add(value)
    return [name for name, seen in values.items() if len(seen) > 1]
