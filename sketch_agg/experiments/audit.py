"""An empirical lower bound on one round's ε, from canaries sent through the real encoder."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import stats

from sketch_agg.codec import sketch
from sketch_agg.codec.codec import Codec, Public
from sketch_agg.codec.compile import compiled
from sketch_agg.codec.mechanism import Mechanism
from sketch_agg.experiments.dme import fresh_keys
from sketch_agg.plan import Plan
from sketch_agg.privacy.accounting import Accountant

# The accountant's curve holds at every δ. Few trials resolve a tiny δ, but they do this one.
RESOLVABLE_DELTA = 0.05
# In deviations of the planned noise. They are fixed in advance, and the bound counts them all.
THRESHOLDS = np.linspace(-4, 8, 49)
_OVERSIZE = 1000.0
_KEYS_PER_BATCH = 2**16


def audit(plan: Plan, trials: int, confidence: float) -> list[dict[str, Any]]:
    """A finding for each canary and δ. All of their bounds hold together at `confidence`."""
    codec = Codec(plan)
    public = codec.public(tf.constant(0, tf.int64))
    updates = canaries(plan, public)
    absent, present = _scores(codec, public, list(updates.values()), trials)
    risk = (1 - confidence) / len(updates)
    return [
        {
            "canary": name,
            "delta": delta,
            "epsilon_lower_bound": lower_bound(absent[:, index], present[:, index], delta, risk),
            "epsilon_claimed": Accountant(plan.channels, delta).epsilon(1),
        }
        for delta in sorted({plan.schedule.delta, RESOLVABLE_DELTA})
        for index, name in enumerate(updates)
    ]


def canaries(plan: Plan, public: Public) -> dict[str, tf.Tensor]:
    """Updates far over the clip norm. The sketch lengthens the last about √r times."""
    shape = plan.sketch
    rng = np.random.default_rng(plan.config.seed)
    dense = aligned = tf.constant(rng.standard_normal(shape.dimension, np.float32))
    gram = compiled(lambda x, h: sketch.unsketch(sketch.sketch(x, h, shape), h, shape))
    for _ in range(10):  # Power iteration, towards the sketch's top singular vector.
        aligned = tf.math.l2_normalize(gram(aligned, public.hashes))
    found = {"spike": tf.one_hot(0, shape.dimension), "dense": dense, "sketch-aligned": aligned}
    return {name: _OVERSIZE * tf.math.l2_normalize(update) for name, update in found.items()}


def lower_bound(absent: np.ndarray, present: np.ndarray, delta: float, risk: float) -> float:
    """The least ε that these scores allow, by Clopper-Pearson limits; wrong with chance `risk`."""
    level = risk / (4 * len(THRESHOLDS))  # Two limits, for each of two rates.

    def limits(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        below = np.searchsorted(np.sort(scores), THRESHOLDS)
        above = len(scores) - below
        low = np.where(above > 0, stats.beta.ppf(level, above, below + 1), 0.0)
        return low, np.where(below > 0, stats.beta.isf(level, above + 1, below), 1.0)

    (_, false_high), (true_low, _) = limits(absent), limits(present)
    ratios = [(true_low - delta) / false_high, (1 - false_high - delta) / (1 - true_low)]
    return math.log(max(1.0, np.max(ratios)))


def _scores(codec: Codec, public: Public, updates: list[tf.Tensor], trials: int) -> np.ndarray:
    """[2, trials, canaries]: the sum along each canary, without it and with it.

    The sum holds only the fewest honest shares, as it does once colluders subtract theirs. The
    worlds share the other clients' noise, which a union bound allows.
    """
    plan = codec.plan
    others = plan.schedule.shares - 1
    sent = [codec.compress(u, tf.constant(1.0), public) for u in (0 * updates[0], *updates)]
    mechanisms = [Mechanism(channel, i) for i, channel in enumerate(plan.channels)]

    def whiten(parts: list[tf.Tensor], in_steps: bool) -> tf.Tensor:
        units = [c.noise_multiplier * (c.scale if in_steps else 1) for c in plan.channels]
        return tf.concat([tf.cast(p, tf.float64) / u for p, u in zip(parts, units, strict=True)], 0)

    directions = tf.math.l2_normalize(tf.stack([whiten(v, False) for v in sent[1:]]), 1, 1e-300)

    def trial(keys: tf.Tensor) -> tf.Tensor:
        def add(totals: list[tf.Tensor], key: tf.Tensor, vectors: Any = sent[0]) -> list[tf.Tensor]:
            return [a + b for a, b in zip(totals, codec.privatize(vectors, key), strict=True)]

        rest = [tf.zeros([channel.size], tf.int64) for channel in plan.channels]
        rest = tf.foldl(add, keys[2:], rest) if others else rest
        worlds = [zip(mechanisms, add(rest, keys[0], vectors), strict=True) for vectors in sent]
        sums = tf.stack([whiten([m.open(t, keys[1]) for m, t in world], True) for world in worlds])
        return tf.stack([tf.reduce_sum(directions * s, 1) for s in (sums[:1], sums[1:])])

    run = tf.function(
        lambda keys: tf.map_fn(trial, keys, fn_output_signature=tf.float64), autograph=False
    )
    batches = math.ceil(trials * (others + 2) / _KEYS_PER_BATCH)
    scores = [run(fresh_keys(-(-trials // batches), others + 2)) for _ in range(batches)]
    return np.concatenate(scores)[:trials].swapaxes(0, 1)
