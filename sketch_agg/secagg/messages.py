"""The stages of a round and the layout of their messages. All integers are little-endian."""

import enum
import struct

import numpy as np

from sketch_agg.errors import SketchAggError
from sketch_agg.secagg.shamir import SECRET_BYTES

VERSION = 1
ROUND_ID_BYTES = 16
SETTINGS_BYTES = 8
KEY_BYTES = 32
# A share of each of the sender's two secrets, and the AEAD's tag.
SEALED_BYTES = 2 * SECRET_BYTES + 16
# Stands in for a share that its holder could not decrypt. It lies outside the field.
NO_SHARE = b"\xff" * SECRET_BYTES

# Version, whether it is a reply, stage, client, round id, digest of the settings.
HEADER = struct.Struct(f"<BBBI{ROUND_ID_BYTES}s{SETTINGS_BYTES}s")
# A client's public keys for encryption and for masks, and its commitment to its self-mask seed.
OWN_KEYS = struct.Struct(f"{KEY_BYTES}s" * 3)
# Records of which a request holds one for each neighbour. Each starts with that neighbour's index.
NEIGHBOUR_KEYS = struct.Struct(f"<I{KEY_BYTES}s{KEY_BYTES}s")
NEIGHBOUR_SHARES = struct.Struct(f"<I{SEALED_BYTES}s")


class ProtocolError(SketchAggError, ValueError):
    """A message was rejected. Its receiver is as it was before, so the round can go on."""


class Stage(enum.IntEnum):
    """In each stage before DONE, the server sends one request to each client, which replies."""

    KEYS = 0
    SHARES = 1
    MASKED_INPUT = 2
    UNMASK = 3
    DONE = 4
    ABANDONED = 5


def bitmap_bytes(clients: int) -> int:
    return (clients + 7) // 8


def to_bitmap(members: np.ndarray) -> bytes:
    return np.packbits(members, bitorder="little").tobytes()


def from_bitmap(body: bytes, clients: int) -> np.ndarray:
    check_size(body, bitmap_bytes(clients))
    bits = np.unpackbits(np.frombuffer(body, np.uint8), bitorder="little").astype(bool)
    if bits[clients:].any():
        raise ProtocolError(f"The message names a client beyond the round's {clients}.")
    return bits[:clients]


def cut(data: bytes, size: int) -> list[bytes]:
    return [data[start : start + size] for start in range(0, len(data), size)]


def check_size(body: bytes, size: int) -> None:
    if len(body) != size:
        raise ProtocolError(f"The message's body has {len(body)} bytes instead of {size}.")


def read_records(body: bytes, record: struct.Struct, most: int) -> dict[int, list[bytes]]:
    """The rest of each record, by the neighbour's index."""
    if len(body) % record.size or len(body) > most * record.size:
        raise ProtocolError(
            f"The message's body has {len(body)} bytes, "
            f"instead of at most {most} records of {record.size}."
        )
    records = {index: rest for index, *rest in record.iter_unpack(body)}
    if len(records) * record.size != len(body) or list(records) != sorted(records):
        raise ProtocolError("The message's neighbours are repeated or out of order.")
    return records


def request_sizes(clients: int, degree: int) -> list[int]:
    """The size of each stage's request when nobody drops out, which is also its limit."""
    bodies = [0, degree * NEIGHBOUR_KEYS.size, degree * NEIGHBOUR_SHARES.size]
    return [HEADER.size + body for body in (*bodies, bitmap_bytes(clients))]


def reply_sizes(degree: int, payload_bytes: int) -> list[int]:
    """The size of each stage's reply when nobody drops out, which is also its limit."""
    bodies = [OWN_KEYS.size, degree * SEALED_BYTES, payload_bytes, (degree + 1) * SECRET_BYTES]
    return [HEADER.size + body for body in bodies]
