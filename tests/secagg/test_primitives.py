import itertools
import math

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy.sparse.csgraph import connected_components

from sketch_agg.secagg import crypto, shamir
from sketch_agg.secagg.graph import NeighbourGraph
from sketch_agg.secagg.shamir import PRIME


def interpolate_at_zero(holders, values):
    points = [int(holder) + 1 for holder in holders]
    terms = (
        int(value) * math.prod(other * pow(other - x, -1, PRIME) for other in points if other != x)
        for x, value in zip(points, values, strict=True)
    )
    return sum(terms) % PRIME


def test_the_field_holds_a_full_key_and_cannot_overflow():
    assert all(PRIME % divisor for divisor in range(2, math.isqrt(PRIME) + 1))
    assert PRIME**shamir.SECRET_ELEMENTS > 2**256
    assert shamir.MAX_HOLDERS < PRIME
    assert shamir.MAX_HOLDERS * PRIME**2 < 2**64


def test_random_elements_fill_the_field():
    elements = shamir.random_elements(1000, 100)
    assert elements.max() < PRIME
    counts, _ = np.histogram(elements, 10, (0, PRIME))
    assert np.abs(counts - 10_000).max() < 700  # Seven deviations.


@pytest.mark.parametrize("threshold", [1, 2, 4, 6])
def test_any_threshold_of_shares_give_the_secret_and_fewer_do_not(threshold):
    (secret,) = shamir.random_elements(1, shamir.SECRET_ELEMENTS)
    holders = np.array([0, 1, 7, 65_536, 500_000, shamir.MAX_HOLDERS - 1])
    shares = shamir.split(secret, holders, threshold)
    subsets = np.array(list(itertools.combinations(range(6), threshold)))
    assert (shamir.combine(holders[subsets], shares[subsets]) == secret).all()

    def from_first(count):
        return [interpolate_at_zero(holders[:count], column) for column in shares[:count].T]

    assert from_first(threshold) == secret.tolist()
    assert from_first(threshold - 1) != secret.tolist()


def test_masks_are_one_aes_256_counter_stream():
    key = bytes(range(32))
    vectors = [np.ones(3, np.uint8), np.ones(70_001, np.uint16), np.ones(2, np.uint32)]
    counters = b"".join(block.to_bytes(16, "big") for block in range(9000))
    stream = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(counters)
    crypto.apply_mask(vectors, key)
    assert b"".join((v - 1).tobytes() for v in vectors) == stream[: 3 + 140_002 + 8]
    crypto.apply_mask(vectors, key, subtract=True)
    assert all((vector == 1).all() for vector in vectors)


def test_keys_differ_by_round_purpose_and_client():
    material = bytes(32)
    keys = [
        key
        for schedule in (crypto.KeySchedule(b"one round"), crypto.KeySchedule(b"another"))
        for client in (1, 2)
        for key in (
            schedule.commitment(material, client),
            schedule.self_mask_key(material, client),
            schedule.private_key(material, client).private_bytes_raw(),
            schedule.pair_mask_key(material, 0, client),
        )
    ]
    assert len(set(keys)) == len(keys)


def test_sealed_shares_cannot_be_reflected_to_their_sender():
    channel = crypto.KeySchedule(b"").channel(bytes(32), 1, 2)
    sealed = crypto.seal(channel, 1, b"shares")
    assert crypto.unseal(channel, 1, sealed) == b"shares"
    assert crypto.unseal(channel, 2, sealed) is None


@pytest.mark.parametrize(("clients", "degree"), [(1, 0), (2, 1), (6, 5), (7, 2), (8, 4), (8, 6)])
def test_graph_is_regular_and_knows_when_it_is_cut(clients, degree):
    graph = NeighbourGraph(clients, degree)
    edges = np.zeros((clients, clients), bool)
    for client in range(clients):
        edges[client, graph.neighbours(client, np.ones(clients, bool))] = True
    assert (edges == edges.T).all()
    assert (edges.sum(axis=1) == degree).all()
    for members in map(np.array, itertools.product([False, True], repeat=clients)):
        if members.any():
            parts, _ = connected_components(edges[members][:, members])
            assert graph.connects(members) == (parts == 1)


def test_each_graph_is_new():
    assert (NeighbourGraph(50, 4).ring != NeighbourGraph(50, 4).ring).any()
