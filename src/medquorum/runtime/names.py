"""Names of sites."""

import unicodedata
from collections.abc import Mapping
from typing import TypeVar

from medquorum.errors import InputError

T = TypeVar("T")

MAX_NAME = 64


def tidy_names(sites: Mapping[str, T]) -> dict[str, T]:
    """The same sites, under names that can be printed and told apart."""
    given: dict[str, str] = {}
    for site in sites:
        name = tidy(site)
        if not 0 < len(name) <= MAX_NAME:
            raise InputError(f'"{name[:80]}" cannot name a site.\nUse 1 to {MAX_NAME} characters.')
        if (other := given.setdefault(folded(name), site)) != site:
            raise InputError(
                f"the sites {other!r} and {site!r} differ only in case, spacing or hidden characters.\n"
                "Rename one, or spell them alike if they are one site."
            )
    return {tidy(site): value for site, value in sites.items()}


def tidy(name: object) -> str:
    spaced = " ".join(unicodedata.normalize("NFC", str(name)).split())
    return "".join(c if c.isprintable() else "_" for c in spaced)


def folded(name: str) -> str:
    return tidy(name).casefold()
