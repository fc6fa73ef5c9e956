"""Distributed mean estimation through the codec, one client at a time."""

import os
from typing import Any

import numpy as np
import tensorflow as tf

from sketch_agg.codec.codec import Codec
from sketch_agg.codec.entropy import KEY_WORDS
from sketch_agg.errors import RoundError
from sketch_agg.experiments.vectors import Generated
from sketch_agg.plan import Plan, theory, wrap


def fresh_keys(*shape: int) -> np.ndarray:
    words = np.frombuffer(os.urandom(4 * KEY_WORDS * int(np.prod(shape))), "<u4")
    return words.reshape(*shape, KEY_WORDS)


class Estimator:
    """Runs a plan's rounds on flat vectors. Each round has new sketches and new noise."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._codec = Codec(plan)
        self._privatize = tf.function(self._codec.privatize, autograph=False)

    def run(self, vectors: Any, round_number: int, unit: float) -> tuple[np.ndarray, float]:
        """The mean in units of the clip norm, which is `unit` long, and its wrap ratio."""
        codec, clients = self._codec, self.plan.config.clients_per_round
        public = codec.public(tf.constant(round_number, tf.int64))
        totals = [np.zeros(channel.size, np.int64) for channel in self.plan.channels]
        previous = compressed = None
        for client in range(clients):
            if (vector := vectors[client]) is not previous:  # Compression is deterministic.
                update = tf.constant(np.asarray(vector, np.float32))
                previous, compressed = vector, codec.compress(update, tf.constant(unit), public)
            for total, sent in zip(totals, self._privatize(compressed, fresh_keys()), strict=True):
                total += sent.numpy()
        pairs = zip(totals, self.plan.channels, strict=True)
        sums = [tf.constant(total % channel.modulus) for total, channel in pairs]
        release = codec.release(sums, tf.constant(clients), public, tf.constant(fresh_keys()))
        return release.mean.numpy(), float(release.wrap_ratio)


def estimate(plan: Plan, vectors: Any, unit: float) -> np.ndarray:
    """One private release of the mean of the clipped vectors."""
    mean, wrap_ratio = Estimator(plan).run(vectors, 0, unit)
    if wrap_ratio > wrap.SPOILT:
        raise RoundError(f"The sum wraps around. Set num_bits to at least {plan.safe_bits}.")
    return mean * np.float32(plan.config.l2_clip)


def measure(plan: Plan, vectors: Any, trials: int, nonzeros: int | None = None) -> dict[str, Any]:
    """Squared error from the mean of the clipped vectors, in units of c². It is not private."""
    config = plan.config
    if isinstance(vectors, Generated):
        unit, truth = 1.0, vectors.mean.astype(float)
    else:
        unit, rows = config.l2_clip, (row.astype(float) for row in vectors)
        truth = sum(row / max(unit, float(np.linalg.norm(row))) for row in rows) / len(vectors)
    estimator = Estimator(plan)
    errors = [np.sum((estimator.run(vectors, i, unit)[0] - truth) ** 2) for i in range(trials)]
    predicted = theory.predict(plan, float(np.sum(truth**2)), nonzeros)
    return {
        "mechanism": config.mechanism,
        "decode_method": config.decode_method,
        "num_parameters": plan.sketch.dimension,
        "clients_per_round": config.clients_per_round,
        "noise_multiplier": plan.noise_multiplier,
        "epsilon": plan.accountant.epsilon(1),
        "compression_rate": plan.sketch.dimension / plan.sketch.size,
        "num_bits": plan.values.bits,
        "upload_bits": 8 * plan.upload_bytes,
        "measured_error": float(np.mean(errors)),
        "standard_error": float(np.std(errors, ddof=1)) / trials**0.5 if trials > 1 else np.nan,
        "predicted_error": predicted.total if predicted else np.nan,
        "central_error": theory.central_error(plan),
    }
