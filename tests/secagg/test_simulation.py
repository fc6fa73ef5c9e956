import concurrent.futures
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sketch_agg.errors import RoundAbandoned
from sketch_agg.secagg.messages import ProtocolError, Stage
from sketch_agg.secagg.packing import Field
from sketch_agg.secagg.parameters import choose_parameters, traffic
from sketch_agg.secagg.simulation import MaskedSum

STAGES = list(Stage)[: Stage.DONE]
FIELDS = st.lists(st.builds(Field, st.integers(0, 20), st.integers(1, 32)), min_size=1, max_size=3)


def inputs(client, fields):
    random = np.random.default_rng(client)
    return [random.integers(-(2**33), 2**33, field.length) for field in fields]


def plain_sum(clients, fields):
    columns = zip(*(inputs(client, fields) for client in clients), strict=True)
    return [(sum(column) % 2**f.bits).tolist() for column, f in zip(columns, fields, strict=True)]


def run(parameters, fields, dropouts=None):
    total = MaskedSum(parameters, fields, dropouts)
    for client in range(parameters.clients):
        total.add(client, inputs(client, fields))
    return [vector.tolist() for vector in total.result()], total


@st.composite
def rounds(draw, tolerated):
    clients = draw(st.integers(1, 16))
    max_dropouts = draw(st.integers(0, clients - 1))
    max_colluders = draw(st.integers(0, clients - 1 - max_dropouts))
    count = draw(st.integers(*((0, max_dropouts) if tolerated else (max_dropouts + 1, clients))))
    gone = draw(st.permutations(range(clients)))[:count]
    dropouts = {client: draw(st.sampled_from(STAGES)) for client in gone}
    return choose_parameters(clients, max_dropouts, max_colluders), dropouts


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(rounds(tolerated=True), FIELDS)
def test_tolerated_dropouts_give_the_exact_sum_of_the_survivors(case, fields):
    parameters, dropouts = case
    result, total = run(parameters, fields, dropouts)
    survivors = [
        i for i in range(parameters.clients) if dropouts.get(i, Stage.UNMASK) == Stage.UNMASK
    ]
    assert total.survivors == survivors
    assert result == plain_sum(survivors, fields)


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(rounds(tolerated=False), FIELDS)
def test_more_dropouts_release_nothing(case, fields):
    parameters, dropouts = case
    with pytest.raises(RoundAbandoned, match="max_dropouts"):
        run(parameters, fields, dropouts)


def test_a_sparse_graph_with_dropouts_at_every_stage():
    parameters, fields = choose_parameters(200, 40, 2), [Field(100, 12), Field(1, 32)]
    assert parameters.degree < 40
    result, _ = run(parameters, fields, {i: STAGES[i // 10] for i in range(40)})
    assert result == plain_sum(range(30, 200), fields)


@pytest.mark.parametrize("cohort", [(1, 0, 0), (2, 1, 0), (9, 0, 0), (100, 10, 10)])
def test_predicted_traffic_is_the_real_traffic(cohort):
    parameters, fields = choose_parameters(*cohort), [Field(1001, 11), Field(2, 32)]
    _, total = run(parameters, fields)
    predicted = traffic(parameters, fields)
    assert predicted.payload_bytes == 1377 + 8
    assert set(total.upload_bytes.values()) == {predicted.key_upload_bytes + 1377 + 8}
    assert set(total.download_bytes.values()) == {predicted.key_download_bytes}


def test_threads_add_side_by_side_and_absent_clients_count_as_dropped():
    fields = [Field(50_000, 16)]
    total = MaskedSum(choose_parameters(20, 3, 1), fields)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda client: total.add(client, inputs(client, fields)), range(3, 20)))
    with pytest.raises(ProtocolError, match="already replied"):
        total.add(3, inputs(3, fields))
    assert total.result()[0].tolist() == plain_sum(range(3, 20), fields)[0]


def test_memory_holds_a_few_vectors_whatever_the_cohort():
    vector = np.ones(250_000, np.uint32)
    tracemalloc.start()
    try:
        total = MaskedSum(choose_parameters(40, 0, 0), [Field(len(vector), 32)])
        for client in range(40):
            total.add(client, [vector])
        (result,) = total.result()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (result == 40).all()
    assert peak < 8 * vector.nbytes
