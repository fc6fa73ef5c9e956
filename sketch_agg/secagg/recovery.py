"""Rebuilds secrets from revealed shares, and checks each against what its owner published."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from sketch_agg.errors import RoundAbandoned
from sketch_agg.secagg import shamir


def recover_secrets(
    shares: Mapping[int, Mapping[int, bytes]],
    threshold: int,
    is_genuine: Callable[[int, bytes], bool],
) -> dict[int, bytes]:
    """Each owner's secret, from its shares by holder. With a spare share, one may be wrong."""
    for owner, held in shares.items():
        if len(held) < threshold:
            raise RoundAbandoned(
                f"The round is abandoned: {len(held)} shares of client {owner}'s secret came back, "
                f"and it takes {threshold}."
            )
    first_tries = _combine([list(held.items())[:threshold] for held in shares.values()])
    secrets = {}
    for (owner, held), first_try in zip(shares.items(), first_tries, strict=True):
        for secret in _candidates(first_try, held, threshold):
            if is_genuine(owner, secret):
                secrets[owner] = secret
                break
        else:
            raise RoundAbandoned(
                f"The round is abandoned: the shares of client {owner}'s secret do not give what "
                "it committed to. That client or its neighbours sent wrong shares."
            )
    return secrets


def _candidates(first_try: bytes, held: Mapping[int, bytes], threshold: int) -> Iterator[bytes]:
    yield first_try
    if len(held) > threshold:
        spare = list(held.items())[: threshold + 1]
        yield from _combine([spare[:out] + spare[out + 1 :] for out in range(threshold)])


def _combine(subsets: list[list[tuple[int, bytes]]]) -> Iterator[bytes]:
    holders = np.array([[holder for holder, _ in subset] for subset in subsets])
    shares = shamir.from_bytes(b"".join(share for subset in subsets for _, share in subset))
    return map(shamir.to_bytes, shamir.combine(holders, shares.reshape(*holders.shape, -1)))
