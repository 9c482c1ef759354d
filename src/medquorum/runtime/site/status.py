"""What the service is doing, as it tells the commands."""

from typing import Literal

import msgspec

from medquorum.ledger.follower import HEARTBEAT, Follower
from medquorum.runtime.site.home import Home, read_json


class StudyStatus(msgspec.Struct):
    line: str = "starting"
    waiting: str | None = None
    """Whom it has been waiting for, for some seconds."""
    problem: str | None = None
    """What the operator must mend or decide. It may quote this site's data, and stays here."""
    paused_at: int | None = None


class Status(msgspec.Struct):
    broker: str | None = None
    problems: list[str] = []
    present: list[str] = []
    """The members heard from lately."""
    studies: dict[str, StudyStatus] = {}
    format: Literal[1] = 1


def present(follower: Follower) -> list[str]:
    return sorted(site for site, tick in follower.heard.items() if follower.ticks - tick <= 3 * HEARTBEAT)


def read_status(home: Home) -> Status | None:
    """None while the service is not running."""
    return (read_json(home.status_file, Status) or Status()) if home.is_serving else None
