"""How many sites it takes."""


def faults(sites: int) -> int:
    """f: how many sites may be faulty."""
    return (sites - 1) // 3


def quorum(sites: int) -> int:
    """q: any two sets of this size share an honest site."""
    return (sites + faults(sites) + 2) // 2
