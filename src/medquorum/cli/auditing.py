"""`verify` and `ledger`: what an auditor does with a run folder."""

import argparse
import json
from pathlib import Path

from medquorum.cli.terminal import Commands, add_command, aligned, counting, say, section


def register(commands: Commands) -> None:
    verify = add_command(commands, "verify", _verify, "audit a run, offline")
    verify.add_argument("folder", type=Path, metavar="DIR", help="a run folder")
    verify.add_argument(
        "--fingerprint",
        action="append",
        default=[],
        metavar="[SITE=]HEX",
        help="fail unless a member has this key fingerprint; may repeat",
    )
    verify.add_argument("--head", metavar="HEX", help="fail unless the ledger ends in this hash")

    ledger = add_command(commands, "ledger", _ledger, "search the ledger")
    ledger.add_argument("folder", type=Path, metavar="DIR", help="a run folder")
    ledger.add_argument("--site", metavar="S", help="only this site's entries, and verdicts that left it out")
    ledger.add_argument("--round", type=counting, metavar="R", help="only this round's entries")
    ledger.add_argument("--json", action="store_true", help="print a JSON list, with an entry on each line")


def _verify(args: argparse.Namespace) -> None:
    """Check a run folder's signatures, blocks and screening, and replay its model."""
    from medquorum.runtime.audit import verify

    audit = verify(args.folder, fingerprints=args.fingerprint, head=args.head)
    say(
        f"{args.folder} is verified: {audit.entries:,} entries, "
        f"{audit.blocks:,} blocks, {audit.rounds:,} rounds."
    )
    section("Checked", audit.checked)
    section("Key fingerprints", aligned(list(audit.members.items())))
    section("Head hash", [audit.head])
    if not args.fingerprint and not args.head:
        say(
            "",
            "Anyone can make a consistent folder with keys of their own. Compare these with a hospital's own",
            "record, or pass that as --fingerprint or --head.",
        )


def _ledger(args: argparse.Namespace) -> None:
    """List a run's entries, oldest first."""
    import msgspec

    from medquorum.runtime.search import entries

    lines = entries(args.folder, site=args.site, round=args.round)
    if args.json:
        # The standard encoder, since it escapes all but ASCII and so every control character.
        objects = ",\n".join(json.dumps(msgspec.to_builtins(line)) for line in lines)
        say("[", *objects.splitlines(), "]")
        return
    rows = [
        (
            str(line.height),
            str(line.round or ""),
            line.author,
            line.kind,
            line.topic or "",
            f"REJECTED: {line.rejected}" if line.rejected else line.summary,
        )
        for line in lines
    ]
    if rows:
        say(*aligned([("block", "round", "site", "entry", "topic", "what"), *rows]))
    else:
        say("No entry matches.")
