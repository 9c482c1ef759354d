"""The names that sites and brokers agree on: subjects, logins, and what a login may do.

to.SITE.SENDER.LEDGER.message   a message for one site
to.SITE.SENDER.LEDGER.blob      a request for a piece of a blob
to.SITE.SENDER.reply.TICKET     an answer; SENDER is `broker` for JetStream's
all.SENDER.LEDGER               a message for all the others
log.LEDGER.EPOCH                a message for the end of a log
live.LEDGER.EPOCH               the same message, once it has its position
"""

from base64 import b32encode
from binascii import crc_hqx
from functools import lru_cache

from blake3 import blake3

API = "$JS.API"
SERVICES = (
    "log.*.*",
    f"{API}.INFO",
    f"{API}.STREAM.CREATE.*",
    f"{API}.STREAM.INFO.*",
    f"{API}.STREAM.DELETE.*",
    f"{API}.DIRECT.GET.*",
)
"""All that a site may ask of JetStream."""
LIVE = "live.*.*"


@lru_cache(maxsize=1024)
def token(name: str) -> str:
    """Stands for a site or a ledger in subjects, where dots, spaces and stars have meanings."""
    return blake3(name.encode()).hexdigest(16)


def permissions(site: str) -> dict[str, list[str]]:
    """A login reads only its own inbox, and sends only under its own name."""
    me = token(site)
    return {
        "publish": [f"to.*.{me}.>", f"all.{me}.*", *SERVICES],
        "subscribe": [f"to.{me}.>", "all.*.*", LIVE],
    }


def nkey(login_key: bytes) -> str:
    """An Ed25519 public key as NATS spells a user's: a prefix that reads "U", the key and its CRC-16."""
    body = b"\xa0" + login_key
    return b32encode(body + crc_hqx(body, 0).to_bytes(2, "little")).decode()
