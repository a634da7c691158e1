"""The arguments and output of `gpuledger audit`, and checking a file, which needs no Django."""

import argparse
import re
import sys
from collections.abc import Sequence

from audit import export_files, hashing
from audit.hashing import BrokenChain, Walk
from gpuledger_agent.terminal import escaped

HELP = "Check that no event of the audit trail was altered or removed, or print its head hash."
BROKEN, UNREADABLE, PARTIAL = 1, 2, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["verify", "head"])
    parser.add_argument(
        "file", nargs="?", help="an export of events to check in place of the database"
    )
    parser.add_argument(
        "--head", type=_hash, metavar="HASH", help="noted earlier; some event must have it"
    )
    parser.add_argument(
        "--after",
        type=_hash,
        metavar="HASH",
        help="the last hash of the file before this one, which this one must follow",
    )


def _hash(text: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", hash := text.strip().lower()):
        raise argparse.ArgumentTypeError("it takes 64 hex digits, as `gpuledger audit head` prints")
    return hash


def names_a_file(arguments: Sequence[str]) -> bool:
    """Whether an argument follows the action, not counting the values of options."""
    words = [
        word
        for before, word in zip(["", *arguments], arguments, strict=False)
        if not word.startswith("-") and not (before.startswith("--") and "=" not in before)
    ]
    return len(words) > 1


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("gpuledger audit", description=HELP)
    add_arguments(parser)
    options = parser.parse_intermixed_args(arguments)
    if options.action != "verify":
        parser.error("head takes no file: `gpuledger audit verify FILE` prints a file's last hash")
    status, message = check_file(options.file, options.head or "", options.after or "")
    print(escaped(message), file=sys.stderr if status else sys.stdout)
    return status


def check_file(path: str, head: str, after: str) -> tuple[int, str]:
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            seen = hashing.walk(export_files.read_links(file), head)
        return _outcome(seen, head, after) if seen.count else (UNREADABLE, f"{path} has no events.")
    except BrokenChain as error:
        return BROKEN, f"{error} {export_files.ADVICE}" if "altered" in str(error) else str(error)
    except export_files.Unreadable as error:
        return UNREADABLE, str(error)
    except UnicodeDecodeError:
        return UNREADABLE, f"{path} is not UTF-8 text. {export_files.ADVICE}"
    except OSError as error:
        return UNREADABLE, f"{path} cannot be read. {error.strerror}."


def _outcome(seen: Walk, head: str, after: str) -> tuple[int, str]:
    if seen.first_missing:
        absent = seen.number - seen.first + 1 - seen.count
        return BROKEN, (
            f"Event {seen.first_missing} was removed, or the export was filtered by team, node or "
            f"GPU: the file lacks {absent:,} of events {seen.first} to {seen.number}. Each of its "
            "rows matches its own hash, which anyone could have recomputed. For proof, check an "
            "export with no such filter."
        )
    if after and seen.starts_after != after:
        return BROKEN, f"Event {seen.first}, the file's first, does not follow the hash in --after."
    hashing.require_head(seen, head)
    if seen.first == 1:
        return 0, whole(seen)
    run = f"Events {seen.first} to {seen.number} are unbroken"
    if after:
        return 0, f"{run} and follow the given hash. Last hash {seen.hash}.\n{_anchor(seen)}"
    return PARTIAL, (
        f"The file starts mid-chain: event {seen.first - 1} and all before it were removed, or "
        f"left out by a filter. {run}, last hash {seen.hash}.\n{_anchor(seen)}\n"
        "To check that it follows an earlier file, give that file's last hash as --after."
    )


def whole(seen: Walk) -> str:
    count = f"{seen.count} event{'s' * (seen.count != 1)}"
    return f"The trail is whole: {count}, head hash {seen.hash or 'none'}.\n{_anchor(seen)}"


def _anchor(seen: Walk) -> str:
    if seen.noted is None:
        return (
            "A chain that was rewritten or cut short would pass too: give --head to rule that out."
        )
    later = f" It says nothing of the {seen.number - seen.noted:,} after that."
    proof = f"The noted head is event {seen.noted}: nothing here up to it has changed since."
    return proof + later * (seen.noted < seen.number)
