"""How much each site counts in an average."""

from bisect import bisect_left
from collections.abc import Mapping

MOST_PERCENT = 45
"""What any f sites may hold together: short of half by enough that the others outweigh them in practice."""


def shares(patients: Mapping[str, int], faults: int) -> dict[str, float]:
    """Weights that sum to one: by patients, capped so that any `faults` sites hold less than half.

    The largest sites are cut down to one common count, the highest that will do. Where none will, because so
    few sites take part, the weights are equal.
    """
    largest_first = sorted(patients.values(), reverse=True)

    def too_high(cap: int) -> bool:
        capped = [min(count, cap) for count in largest_first]
        return 100 * sum(capped[:faults]) > MOST_PERCENT * sum(capped)

    cap = max(1, bisect_left(range(1, max(largest_first, default=0) + 1), True, key=too_high))
    total = sum(min(count, cap) for count in largest_first)
    return {site: min(count, cap) / total for site, count in patients.items()}
