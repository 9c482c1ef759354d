"""Shamir's secret sharing, of whole vectors at once. Holders are numbered from 1."""

from functools import lru_cache
from math import prod

import numpy as np

from medquorum.crypto import field
from medquorum.crypto.field import PRIME, Elements

Holders = tuple[int, ...]


@lru_cache(maxsize=64)
def powers(holders: Holders, count: int) -> Elements:
    """The Vandermonde matrix, with a row for each holder."""
    return field.from_ints([pow(x, k, PRIME) for x in holders for k in range(count)], len(holders), count)


@lru_cache(maxsize=64)
def _lagrange(known: Holders, wanted: Holders) -> Elements:
    inverses = [pow(prod(x - other for other in known if other != x), -1, PRIME) for x in known]
    weights = [
        prod(at - other for other in known if other != x) * inverse
        for at in wanted
        for x, inverse in zip(known, inverses, strict=True)
    ]
    return field.from_ints(weights, len(wanted), len(known))


def deal(secrets: Elements, holders: Holders, degree: int) -> Elements:
    """A row of shares for each holder. Any `degree` rows say nothing of the secrets."""
    coefficients = np.concatenate([secrets[None], field.random(degree, len(secrets))])
    return field.matmul(powers(holders, degree + 1), coefficients)


def recover(shares: Elements, holders: Holders, degree: int) -> tuple[Elements, list[bool]]:
    """The secrets, and for each whether all of its shares lie on one polynomial of that degree."""
    needed = degree + 1
    if len(holders) < needed:
        raise ValueError(f"{needed} shares are needed")
    values = field.matmul(_lagrange(holders[:needed], (0, *holders[needed:])), shares[:needed])
    return values[0], (values[1:] == shares[needed:]).all(axis=(0, 2)).tolist()
