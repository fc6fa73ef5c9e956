import itertools
import math

import numpy as np
import pytest
from scipy.stats import hypergeom

from sketch_agg.errors import ConfigError
from sketch_agg.secagg.graph import NeighbourGraph
from sketch_agg.secagg.packing import Field
from sketch_agg.secagg.parameters import choose_parameters, parameters_at_degree, traffic


@pytest.mark.parametrize(
    ("n", "dropouts", "colluders"),
    [(100, 10, 10), (100, 0, 30), (300, 90, 0), (1000, 100, 100), (100_000, 30_000, 5000)],
)
def test_stated_failure_probabilities(n, dropouts, colluders):
    chosen = choose_parameters(n, dropouts, colluders)
    k, t = chosen.degree, chosen.threshold
    lost = (n - dropouts) * hypergeom.sf(k + 1 - t, n - 1, dropouts, k)
    lost += dropouts * hypergeom.sf(k - t, n - 1, max(dropouts - 1, 0), k)
    exposed = (n - colluders) * hypergeom.sf(t - 1, n - 1, colluders, k)
    cut = math.comb(n, 2) * math.perm(dropouts + colluders, k) / math.perm(n, k)
    assert chosen.correctness_failure == pytest.approx(lost, rel=1e-6, abs=0)
    assert chosen.security_failure == pytest.approx(exposed + cut, rel=1e-6, abs=0)
    assert lost <= 2**-30
    assert exposed + cut <= 2**-40
    assert parameters_at_degree(n, dropouts, colluders, k - 2).security_failure > 2**-40


def test_every_small_cohort_is_safe_against_its_worst_case():
    for n in range(1, 17):
        for dropouts in range(n):
            for colluders in range(n - dropouts):
                chosen = choose_parameters(n, dropouts, colluders)
                assert colluders < chosen.threshold <= chosen.degree + 1 - dropouts
                assert chosen.degree == n - 1 or chosen.degree > dropouts + colluders


def test_cut_bound_covers_the_enumerated_probability():
    graph = NeighbourGraph(12, 4)
    everyone = np.arange(12)
    cut = [
        not graph.connects(~np.isin(everyone, gone)) for gone in itertools.combinations(everyone, 4)
    ]
    assert 0 < np.mean(cut) <= parameters_at_degree(12, 2, 2, 4).security_failure < 1


@pytest.mark.parametrize("tolerances", [(49_999, 50_000), (99_999, 0), (0, 99_999)])
def test_extreme_tolerances_give_the_complete_graph(tolerances):
    chosen = choose_parameters(100_000, *tolerances)
    assert (chosen.degree, chosen.threshold) == (99_999, 100_000 - tolerances[0])


@pytest.mark.parametrize("tolerances", [(5, 5), (10, 0), (-1, 0), (0, -1)])
def test_impossible_tolerances_name_the_cure(tolerances):
    with pytest.raises(ConfigError, match="add up to at most 9"):
        choose_parameters(10, *tolerances)


def test_impossible_sizes():
    for clients in (0, 1_000_001):
        with pytest.raises(ConfigError, match="1 to 1,000,000 clients"):
            choose_parameters(clients, 0, 0)
    with pytest.raises(ConfigError, match="even"):
        parameters_at_degree(10, 0, 0, 3)


def test_a_hundred_clients_send_under_ten_kilobytes_of_keys():
    assert traffic(choose_parameters(100, 10, 10), [Field(10**6, 16)]).key_upload_bytes < 10_000
