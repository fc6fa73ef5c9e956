"""A plan's encoder and decoder, on flat vectors."""

from typing import NamedTuple

import tensorflow as tf

from sketch_agg.codec import clip, monitor, rotate, sketch
from sketch_agg.codec.compile import compiled
from sketch_agg.codec.decode import decode
from sketch_agg.codec.mechanism import Mechanism
from sketch_agg.codec.signs import draw_signs
from sketch_agg.plan import Plan, wrap


class Public(NamedTuple):
    """The randomness that all parties share in one round."""

    hashes: sketch.Hashes
    rotation_signs: tf.Tensor


class Release(NamedTuple):
    """What the server learns in one round."""

    mean: tf.Tensor  # In units of the clip norm.
    vote: tf.Tensor  # The mean vote on the clip norm, near [−1, 1]; 0 if the clip is fixed.
    signal: tf.Tensor
    wrap_ratio: tf.Tensor


class Codec:
    """A client runs `compress`, then `privatize`. The server runs `release` on the modular sums."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._mechanisms = [Mechanism(channel, i) for i, channel in enumerate(plan.channels)]
        # Compiled apart: in one program XLA cannot rule out aliasing, and the sketch runs scalar.
        self._sketch = compiled(self._sketch_uncompiled)
        self._rotate = rotate.rotator(plan.rotation)
        self._decompress = compiled(self._decompress_uncompiled)

    def public(self, round_number: tf.Tensor) -> Public:
        seed = tf.stack([tf.constant(self.plan.config.seed, tf.int64), round_number])
        hash_seed, rotation_seed = tf.unstack(tf.random.split(seed, 2, alg="philox"))
        return Public(
            sketch.draw_hashes(hash_seed, self.plan.sketch),
            draw_signs(rotation_seed, (self.plan.values.size,)),
        )

    def compress(self, update: tf.Tensor, clip_norm: tf.Tensor, public: Public) -> list[tf.Tensor]:
        """One float32 vector for each channel. It holds no float64, so a TPU can run it."""
        # Scaling commutes with the sketch, which has fewer values to scale.
        sketched = update if self.plan.sketch.is_identity else self._sketch(update, public.hashes)
        unit, vote = clip.normalize(update, clip_norm, sketched)
        rotated = self._rotate(unit, public.rotation_signs)
        return [rotated, tf.reshape(vote, [1])] if self.plan.votes else [rotated]

    def privatize(self, vectors: list[tf.Tensor], key: tf.Tensor) -> list[tf.Tensor]:
        """The residues of each channel. This step alone carries the guarantee."""
        pairs = zip(self._mechanisms, vectors, strict=True)
        return [mechanism.encode(vector, key) for mechanism, vector in pairs]

    def release(
        self, totals: list[tf.Tensor], survivors: tf.Tensor, public: Public, key: tf.Tensor
    ) -> Release:
        """`key` is the server's, for the central mechanism's noise and for empty seats."""
        plan = self.plan
        shares = clients = tf.cast(survivors, tf.float64)
        pairs = list(zip(self._mechanisms, totals, strict=True))
        if plan.schedule.secret_rate is not None:
            # Neither the noise nor the divisor may depend on who was sampled.
            shares = tf.constant(plan.schedule.seats, tf.float64)
            if plan.config.max_dropouts:
                pairs = [(m, m.add_shares(total, shares - clients, key)) for m, total in pairs]
            clients = tf.constant(plan.config.clients_per_round, tf.float64)
        total, *votes = (mechanism.open(total, key) for mechanism, total in pairs)
        unit = 1 / (plan.values.scale * clients)
        noise_stddev = unit * tf.sqrt(wrap.noise_variance(plan.values, shares))
        vote = votes[0][0] / (plan.votes.scale * clients) if plan.votes else 0.0
        signal = monitor.estimate_signal(total, plan.values, shares) * (shares / clients) ** 2
        return Release(
            mean=self._decompress(
                tf.cast(total * unit, tf.float32), public, tf.cast(noise_stddev, tf.float32)
            ),
            vote=tf.cast(vote, tf.float32),
            signal=tf.cast(signal, tf.float32),
            wrap_ratio=tf.cast(monitor.estimate_wrap_ratio(total, plan.values, shares), tf.float32),
        )

    def _sketch_uncompiled(self, update: tf.Tensor, hashes: sketch.Hashes) -> tf.Tensor:
        return sketch.sketch(update, hashes, self.plan.sketch)

    def _decompress_uncompiled(
        self, rotated: tf.Tensor, public: Public, noise_stddev: tf.Tensor
    ) -> tf.Tensor:
        shape = self.plan.sketch
        sketched = rotate.unrotate(rotated, public.rotation_signs, self.plan.rotation, shape.size)
        return decode(sketched, public.hashes, shape, self.plan.config.decode_method, noise_stddev)
