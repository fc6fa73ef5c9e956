import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from sketch_agg.errors import DataError
from sketch_agg.privacy.journal import Journal
from sketch_agg.privacy.ledger import Ledger
from sketch_agg.privacy.sampling import PoissonSampler, ShuffleSampler


@settings(max_examples=200)
@given(st.integers(1, 40), st.data())
def test_shuffled_cohorts_are_distinct_and_cost_what_is_planned(population, data):
    size = data.draw(st.integers(1, population))
    sampler = ShuffleSampler(population, size, seed=data.draw(st.integers(0, 9)))
    counts = np.zeros(population, int)
    for rounds, cohort in enumerate(itertools.islice(sampler.cohorts(), 30), 1):
        assert len(set(cohort)) == size
        counts[cohort] += 1
        assert counts.max() == sampler.participations(rounds)


def test_poisson_cohorts_are_binomial_fit_their_seats_and_ignore_seeds():
    sampler = PoissonSampler(200, 20)
    np.random.seed(0)
    cohorts = list(itertools.islice(sampler.cohorts(), 4000))
    sizes = [len(cohort) for cohort in cohorts]
    assert max(sizes) <= sampler.seats
    assert np.mean(sizes) == pytest.approx(20, abs=0.45)
    assert np.var(sizes) == pytest.approx(18, rel=0.2)
    assert stats.chisquare(np.bincount(np.concatenate(cohorts))).pvalue > 1e-9
    np.random.seed(0)
    assert not np.array_equal(next(sampler.cohorts()), cohorts[0])


def test_poisson_takes_everybody_at_rate_one():
    sampler = PoissonSampler(5, 5)
    assert (sampler.seats, sampler.participations(7)) == (5, 7)
    assert list(next(sampler.cohorts())) == [0, 1, 2, 3, 4]


def spend(path, sampler, rounds):
    ledger = Ledger(Journal(path) if path.exists() else Journal.create(path, {}), sampler)
    cohorts = []
    for _ in range(rounds):
        cohort, participations = ledger.draw()
        ledger.charge(cohort, 1, 1.0)
        assert ledger.participations == participations
        cohorts.append(cohort)
    return ledger, cohorts


def test_a_reopened_ledger_deals_the_next_unused_cohort(tmp_path):
    sampler = ShuffleSampler(10, 3, seed=1)
    dealt = [c for _ in range(3) for c in spend(tmp_path / "ledger", sampler, 3)[1]]
    np.testing.assert_array_equal(dealt, list(itertools.islice(sampler.cohorts(), 9)))


def test_poisson_counts_are_real_across_resumes_and_stay_private(tmp_path):
    sampler, path = PoissonSampler(50, 10), tmp_path / "ledger"
    cohorts = [c for _ in range(4) for c in spend(path, sampler, 5)[1]]
    ledger, _ = spend(path, sampler, 0)
    assert ledger.participations == np.bincount(np.concatenate(cohorts)).max()
    (secret,) = tmp_path.glob("*.secret")
    assert secret.stat().st_mode & 0o077 == 0
    assert set(Journal(path).entries[0]) == {"entry", "round", "participations", "epsilon"}
    before = ledger.participations
    ledger.forget_members()
    ledger, later = spend(path, sampler, 3)
    assert ledger.participations == before + np.bincount(np.concatenate(later)).max()


def test_a_torn_last_line_is_dropped_and_other_damage_is_refused(tmp_path):
    path = tmp_path / "ledger"
    spend(path, ShuffleSampler(4, 2, 0), 3)
    whole = path.read_bytes()
    path.write_bytes(whole + b'{"entry": 3, "rou')
    assert spend(path, ShuffleSampler(4, 2, 0), 1)[0].releases == 4
    assert path.read_bytes().startswith(whole)
    lines = whole.splitlines(keepends=True)
    for damaged in (b"", lines[0] + lines[2], lines[0] + b"garbage\n"):
        path.write_bytes(damaged)
        with pytest.raises(DataError, match="damaged"):
            Journal(path)
