"""Bisection that ends on the safe side of a threshold."""

import math
from collections.abc import Callable


def boundary(
    holds: Callable[[float], bool], good: float, bad: float, tolerance: float = 1e-9
) -> float:
    """The value nearest `bad` at which `holds` is true, to a relative tolerance.

    Both ends are positive, in either order, and `holds(good)` is taken to be true.
    """
    while abs(math.log(good / bad)) > tolerance:
        middle = math.sqrt(good * bad)
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return good
