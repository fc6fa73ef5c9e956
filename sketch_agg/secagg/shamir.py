"""Shamir's secret sharing, on whole arrays at a time.

A secret, and each share of it, is 12 elements of a 22-bit prime field. The field is small enough
that a dot product of a million terms fits in 64 bits, so sharing is one matrix product.
"""

import os

import numpy as np

from sketch_agg.secagg.packing import Field, pack, unpack

PRIME = 2**22 - 3
MAX_HOLDERS = 1_000_000
SECRET_ELEMENTS = 12
_ELEMENT_BITS = 24
SECRET_BYTES = SECRET_ELEMENTS * _ELEMENT_BITS // 8


def random_elements(rows: int, columns: int) -> np.ndarray:
    """Exactly uniform field elements, from the operating system's entropy."""
    elements = np.full((rows, columns), PRIME, np.uint64)
    while (redraw := elements >= PRIME).any():
        words = np.frombuffer(os.urandom(4 * int(redraw.sum())), np.uint32)
        elements[redraw] = words >> (32 - PRIME.bit_length())
    return elements


def to_bytes(elements: np.ndarray) -> bytes:
    return pack([elements.ravel()], [Field(elements.size, _ELEMENT_BITS)])


def from_bytes(data: bytes) -> np.ndarray:
    """One row for each secret or share. Values outside the field are kept as they are."""
    (elements,) = unpack(data, [Field(8 * len(data) // _ELEMENT_BITS, _ELEMENT_BITS)])
    return elements.reshape(-1, SECRET_ELEMENTS)


def split(secret: np.ndarray, holders: np.ndarray, threshold: int) -> np.ndarray:
    """One row of shares for each holder. Holder i gets the polynomials' values at i + 1."""
    coefficients = np.vstack([secret, random_elements(threshold - 1, len(secret))])
    points = holders.astype(np.uint64) + 1
    powers = np.ones((threshold, len(points)), np.uint64)
    for exponent in range(1, threshold):
        powers[exponent] = powers[exponent - 1] * points % PRIME
    return powers.T @ coefficients % PRIME


def combine(holders: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Many secrets at once, from holders [secret, t] and their shares [secret, t, element]."""
    # In a complete graph every secret has the same holders, so one set of weights serves all.
    distinct, which = np.unique(holders, axis=0, return_inverse=True)
    weights = _lagrange_at_zero(distinct.astype(np.int64) + 1)[which].astype(np.uint64)
    return np.einsum("st,ste->se", weights, shares) % PRIME


def _lagrange_at_zero(points: np.ndarray) -> np.ndarray:
    """For each row x, the weights w_i = Π_{j≠i} x_j / (x_j − x_i)."""
    product = np.ones_like(points[:, :1])
    denominators = np.ones_like(points)
    for j in range(points.shape[1]):
        point = points[:, j : j + 1]
        factors = point - points
        # Dividing by x_i here lets every weight share the numerator Π x_j.
        factors[:, j : j + 1] = point
        denominators = denominators * factors % PRIME
        product = product * point % PRIME
    return product * _inverse(denominators) % PRIME


def _inverse(elements: np.ndarray) -> np.ndarray:
    """Fermat's x**(p − 2), by squaring."""
    result = np.ones_like(elements)
    for bit in f"{PRIME - 2:b}":
        result = result * result % PRIME
        if bit == "1":
            result = result * elements % PRIME
    return result
