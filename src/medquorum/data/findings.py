"""One site's dry run: what is wrong with its table, and what it would name to the others."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Findings:
    """For this site's eyes only."""

    rows: int
    patients: int
    problems: list[str]
    """Each would stop a study."""
    warnings: list[str]
    roles: dict[str, str]
    """What each column would be used as, or why it would be left out."""
    levels: dict[str, list[str]]
    """The levels that this site would name, by column."""
