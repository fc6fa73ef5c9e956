import numpy as np
import pytest

from sketch_agg.errors import ConfigError, DataError
from sketch_agg.secagg.packing import Field, pack, packed_bytes, unpack


@pytest.mark.parametrize("bits", range(1, 33))
def test_layout_is_one_little_endian_integer(bits):
    for length in (0, 1, 7, 8, 9, 67):
        values = np.random.default_rng(length).integers(-(2**40), 2**40, length)
        fields = [Field(length, bits)]
        number = sum(int(value) % 2**bits << bits * i for i, value in enumerate(values))
        data = number.to_bytes(-(-length * bits // 8), "little")
        assert pack([values], fields) == data
        assert packed_bytes(fields) == len(data)
        assert unpack(data, fields)[0].tolist() == (values % 2**bits).tolist()


def test_each_field_starts_on_a_byte_and_inputs_are_left_alone():
    fields = [Field(3, 3), Field(1, 32), Field(1, 1)]
    vectors = [np.array([1, 2, 255], np.uint8), np.array([-2], np.int8), np.array([1])]
    data = pack(vectors, fields)
    assert data == bytes([0b11_010_001, 1, 254, 255, 255, 255, 1])
    assert [vector.tolist() for vector in unpack(data, fields)] == [[1, 2, 7], [2**32 - 2], [1]]
    assert vectors[0].tolist() == [1, 2, 255]


@pytest.mark.parametrize(
    "vectors", [[], [np.zeros(2)], [np.zeros(3, int)], [np.zeros((1, 2), int)]]
)
def test_vectors_must_fit(vectors):
    with pytest.raises(DataError, match="The sum takes"):
        pack(vectors, [Field(2, 8)])


def test_payload_must_fit():
    with pytest.raises(DataError, match="3 bytes instead of 2"):
        unpack(bytes(3), [Field(2, 8)])


@pytest.mark.parametrize(("length", "bits"), [(1, 0), (1, 33), (-1, 8)])
def test_impossible_fields(length, bits):
    with pytest.raises(ConfigError):
        Field(length, bits)
