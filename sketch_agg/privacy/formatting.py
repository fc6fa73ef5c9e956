"""How an ε is written for people."""

import decimal


def format_epsilon(epsilon: float) -> str:
    """Four digits, rounded up so that the figure shown is still a bound."""
    context = decimal.Context(prec=4, rounding=decimal.ROUND_CEILING)
    return f"{float(context.create_decimal(repr(epsilon))):g}"
