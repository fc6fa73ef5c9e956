"""One noisy modular sum, with its privacy map. docs/privacy.md derives each bound."""

import dataclasses
import math

import numpy as np

DISCRETE_MECHANISMS = ("skellam", "discrete_gaussian")


def _pair_variances(stddev: float, shares: int) -> np.ndarray:
    """σ²·j/(j+1) for j = 1 … k−1: each share's variance given the sum and the earlier shares."""
    j = np.arange(1, shares)
    return stddev**2 * j / (j + 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Channel:
    """A vector in the unit ball that each client scales, noises and sends modulo 2**bits.

    The encoder and the accountant both read this one description.
    """

    mechanism: str
    size: int
    bits: int
    scale: float  # s: grid steps in one unit.
    noise_multiplier: float
    shares: int  # k: the fewest honest clients in a released sum.

    @property
    def modulus(self) -> int:
        return 2**self.bits

    @property
    def client_stddev(self) -> float:
        """σ: the noise that each client adds, in grid steps."""
        if self.mechanism == "central":
            return 0.0
        return self.noise_multiplier * self.scale / math.sqrt(self.shares)

    @property
    def server_stddev(self) -> float:
        return self.noise_multiplier * self.scale if self.mechanism == "central" else 0.0

    @property
    def rounds_after_noise(self) -> bool:
        """Whether clients round to nearest after their noise, rather than at random before it."""
        return self.mechanism == "gaussian" and self.noise_multiplier > 0

    @property
    def rounding_variance(self) -> float:
        """One client's, for a coordinate whose fractional part is uniform."""
        return 1 / 12 if self.rounds_after_noise else 1 / 6

    @property
    def sensitivity(self) -> float:
        """Δ₂ in grid steps. Random rounding is redrawn until it keeps within this norm."""
        s, root = self.scale, math.sqrt(self.size)
        if self.rounds_after_noise:
            return s
        # β = exp(−1/2) bounds the chance of a redraw, and makes √(2 ln(1/β)) one.
        return min(s + root, math.sqrt(s**2 + self.size / 4 + s + root / 2))

    @property
    def effective_multiplier(self) -> float:
        """The deviation of the honest noise over the sensitivity."""
        return self.noise_multiplier * self.scale / self.sensitivity

    def rounding_loss(self) -> float:
        """λ for one round: how far rounding after the noise is from the Gaussian mechanism."""
        if not self.rounds_after_noise or self.shares == 1:
            return 0.0
        # θ = 2 Σ a^(l²), bounded by a geometric series from l = 3 on.
        a = np.exp(-2 * np.pi**2 * _pair_variances(self.client_stddev, self.shares))
        if a[0] >= 0.4:
            return math.inf
        theta = 2 * (a + a**4 + a**9 / (1 - a))
        return self.size * float(np.sum(2 * np.arctanh(theta)))

    def rdp(self, orders: np.ndarray) -> np.ndarray:
        """Rényi DP of one round, apart from `rounding_loss`. Skellam needs integer orders."""
        gaussian = orders / (2 * self.effective_multiplier**2)
        l2 = self.sensitivity
        l1 = min(math.sqrt(self.size) * l2, l2**2)
        variance = self.shares * self.client_stddev**2
        if self.mechanism == "skellam":  # Agarwal, Kairouz and Liu (2021).
            return gaussian + np.minimum(
                ((2 * orders - 1) * l2**2 + 6 * l1) / (4 * variance**2), 3 * l1 / (2 * variance)
            )
        if self.mechanism == "discrete_gaussian":  # Kairouz, Liu and Steinke (2021).
            if self.client_stddev < 0.5:
                return np.full(orders.shape, math.inf)
            variances = _pair_variances(self.client_stddev, self.shares)
            tau = 10 * np.sum(np.exp(-2 * np.pi**2 * variances))
            l1, l2 = l1 / math.sqrt(variance), l2 / math.sqrt(variance)
            return np.minimum(
                gaussian + tau * self.size,
                orders / 2 * (l2**2 + 2 * l1 * tau + tau**2 * self.size),
            )  # Their third bound, (l2 + √M·τ)², is never below the second, as l1 ≤ √M·l2.
        return gaussian
