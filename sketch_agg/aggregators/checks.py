"""Checks that run inside the server's graph, so that they hold on every TFF runtime."""

import re

import tensorflow as tf

from sketch_agg.plan import Plan, wrap

_PREFIX = "sketch-agg: "


def failed_check(error_text: str) -> str | None:
    """The message of a check from this file, if a TensorFlow error holds one."""
    match = re.search(rf"\[{_PREFIX}([^\]]*)\]", error_text)
    return match[1] if match else None


def check_round(
    plan: Plan, round_number: tf.Tensor, survivors: tf.Tensor, wrap_ratio: tf.Tensor
) -> list[tf.Operation]:
    """Ops that fail unless the round's result may be released. Rounds count from 0."""
    config, schedule = plan.config, plan.schedule
    count = tf.strings.as_string(survivors)
    bits = "the bits that auto chose" if plan.smaller else f"num_bits={plan.values.bits}"
    other_cure = ", or leave it unset" if config.num_bits and not plan.smaller else ""
    rules = [
        (
            survivors >= schedule.min_survivors,
            count + f" clients took part, but the noise needs at least {schedule.min_survivors}. "
            "Supply more clients, lower clients_per_round or raise max_dropouts.",
        ),
        (
            (wrap_ratio <= wrap.SPOILT) | (survivors > schedule.seats),
            f"The sum wraps around at {bits}, which spoils the result. "
            f"Set num_bits to at least {plan.safe_bits}{other_cure}.",
        ),
        (
            (survivors <= schedule.seats)
            | ((wrap_ratio <= wrap.SPOILT) & (schedule.secret_rate is None)),
            count + f" clients took part, but the round is planned for {schedule.seats}. "
            "Supply that many, or raise clients_per_round.",
        ),
    ]
    if config.epsilon is not None:
        rules.append(
            (
                round_number < config.total_rounds,
                f"epsilon={config.epsilon:g} is spent after total_rounds={config.total_rounds}. "
                "Plan for more rounds from the start.",
            )
        )
    return [tf.debugging.Assert(holds, [_PREFIX + message]) for holds, message in rules]
