import json
import math

import numpy as np
import pytest

from sketch_agg.cli.main import main
from sketch_agg.config import AggregationConfig
from sketch_agg.plan import make_plan, theory


def plan_of(dimension, **settings):
    defaults = {"noise_multiplier": 1.0, "clients_per_round": 50, "total_rounds": 1}
    return make_plan(AggregationConfig(**defaults | settings), dimension)


def test_the_means_error_has_its_closed_form():
    plan = plan_of(60_000, compression_rate=20, num_repeats=3, noise_multiplier=0.7)
    error, noise = theory.predict(plan, signal=0.3), 60_000 * (0.7 / 50) ** 2
    assert error.sketch == pytest.approx((20 - 1 / 3) * 0.3)
    assert error.noise == pytest.approx(noise)
    assert error.rounding == pytest.approx(noise / (12 * plan.values.client_stddev**2))
    assert theory.central_error(plan) == pytest.approx(noise)


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 6, 15, 50])
def test_the_medians_error_follows_simulated_medians(rows):
    settings = {"compression_rate": 10, "num_repeats": rows}
    mean = theory.predict(plan_of(30_000, **settings))
    median = theory.predict(plan_of(30_000, decode_method="median", **settings))
    draws = np.random.default_rng(0).normal(size=(100_000, rows))
    simulated = np.median(draws, 1).var() / draws.mean(1).var()
    assert median.total / mean.total == pytest.approx(simulated, rel=0.035)


def test_lassos_error_is_that_of_least_squares_on_the_support():
    plan = plan_of(10_000, decode_method="lasso", compression_rate=50)
    size, rng = plan.sketch.size, np.random.default_rng(0)
    matrices = rng.choice([-1, 1], (50, size, 40)) / size**0.5
    gain = np.mean([np.trace(np.linalg.inv(a.T @ a)) for a in matrices])
    assert theory.predict(plan, nonzeros=40).noise == pytest.approx(gain / 50**2, rel=0.02)
    assert theory.predict(plan) is None
    assert theory.predict(plan, nonzeros=size) is None


@pytest.mark.parametrize(
    ("mechanism", "slack", "signal"),
    [("gaussian", 0.1, 1.0), ("gaussian", 0.01, 0.1), ("skellam", 0.5, 1.0)],
)
def test_no_setting_on_a_grid_beats_the_advice(mechanism, slack, signal):
    dimension = 200_000
    limit = (1 + slack) * dimension / 50**2
    best = theory.recommend(plan_of(dimension, mechanism=mechanism), slack, signal)
    assert best.predicted_error(signal).total <= limit * (1 + 1e-9)
    assert best.values.bits >= best.safe_bits
    rivals = []
    for rate in np.linspace(0.5, 1, 26) * (1 + slack * dimension / 50**2 / signal):
        safe = plan_of(dimension, mechanism=mechanism, compression_rate=rate).safe_bits
        for bits in range(safe, safe + 4):
            plan = plan_of(dimension, mechanism=mechanism, compression_rate=rate, num_bits=bits)
            if plan.predicted_error(signal).total <= limit:
                rivals.append(plan.upload_bytes)
    assert 0.9 * min(rivals) < best.upload_bytes <= 1.01 * min(rivals)


def test_the_advised_bits_level_off_in_d_and_fall_with_epsilon():
    def size(dimension, epsilon):
        plan = plan_of(dimension, noise_multiplier=None, epsilon=epsilon)
        best = theory.recommend(plan, 0.1)
        # With (d/m)·c² at most a tenth of d·(zc/n)², m is at least 10·(n/z)².
        assert 1 <= best.sketch.size / (10 * (50 / plan.noise_multiplier) ** 2) < 1.3
        return best.upload_bytes

    assert size(10**8, 1.0) == pytest.approx(size(10**6, 1.0), rel=0.03)
    assert size(10**6, 0.5) < size(10**6, 1.0) / 2


@pytest.mark.parametrize("dimension", [1, 2, 30])
def test_a_short_vector_is_not_sketched(dimension):
    assert theory.recommend(plan_of(dimension), 0.1).sketch.is_identity


def test_there_is_no_advice_without_noise():
    summary = theory.summarize_theory(plan_of(1000, noise_multiplier=0), 0.1)
    assert summary["recommended"] is summary["bits_scale_up_to_constants"] is None


def test_the_scale_is_the_theorems():
    epsilon = 1.9931  # Of the Gaussian mechanism at z = 2 and δ = 1e-5.
    expected = (50 * epsilon) ** 2 * math.log2(50)
    assert theory.bits_scale(plan_of(10**6, noise_multiplier=2)) == pytest.approx(expected, 5e-3)
    assert theory.bits_scale(plan_of(1000, noise_multiplier=2)) == 1000


def test_following_the_printed_advice_gives_what_it_promised(capsys):
    def plan(*flags):
        sizes = ["--num_parameters=1000000", "--population=3400", "--noise_multiplier=0.5"]
        assert main(["plan", "--json", *sizes, *flags]) == 0
        return json.loads(capsys.readouterr().out)

    advice = plan()["recommended"]
    followed = plan(*(f"--{name}={advice[name]}" for name in ("compression_rate", "num_bits")))
    assert followed["upload_bytes"] == advice["upload_bytes"]
    assert followed["predicted_error"]["total"] == pytest.approx(advice["predicted_error"])


def test_repeatable_noise_gets_advice_but_no_epsilon(capsys):
    assert main(["plan", "--task=emnist", "--repeatable_noise"]) == 0
    output = capsys.readouterr().out
    assert "Advice" in output and "ε =" not in output
