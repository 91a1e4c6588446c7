"""Cuts real logs in many places, and counts the cuts that claim more than the whole log does.

python benchmarks/cut_logs.py FILE... [--cuts 40] [--seed 0]
"""

import argparse
import random
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from npufit.api.checking import read_alone
from npufit.confirmation.logged import target_of
from npufit.errors import InputError
from npufit.toolchain.logs import read_logs


def claims(file: Path) -> set[str] | None:
    """None when the log is refused."""
    try:
        reading = read_logs([file])
        result = read_alone(target_of(reading), reading)
    except InputError:
        return None
    return {claim for claim, is_made in (("status 0", result.ok), ("whole", result.whole)) if is_made}


def cuts(text: bytes, draw: random.Random) -> Iterator[tuple[str, bytes]]:
    lines = text.splitlines(keepends=True)
    start, end = sorted(draw.sample(range(1, len(lines)), 2))
    yield "end", b"".join(lines[: draw.choice((start, end))])
    yield "end, within a line", text[: draw.randrange(len(text))]
    yield "head", b"".join(lines[draw.choice((start, end)) :])
    yield "both ends", b"".join(lines[start:end])
    yield "middle, marked", b"".join([*lines[:start], b"...\n", *lines[end:]])
    yield "middle, unmarked", b"".join([*lines[:start], *lines[end:]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--cuts", type=int, default=40, help="of each kind, for each file")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    draw, tally = random.Random(arguments.seed), Counter[tuple[str, str]]()
    with tempfile.TemporaryDirectory() as scratch:
        for file in arguments.files:
            text, whole, copy = file.read_bytes(), claims(file), Path(scratch, file.name)
            for _ in range(arguments.cuts if whole is not None and text.count(b"\n") > 3 else 0):
                for kind, cut in cuts(text, draw):
                    copy.write_bytes(cut)
                    made = claims(copy) or set()
                    tally.update({(kind, "cuts"): 1, (kind, "status 0"): "status 0" in made})
                    if more := made - (whole or set()):
                        tally[kind, "claim more"] += 1
                        print(f"{file}: {kind}, {len(cut)} bytes: {', '.join(sorted(more))}")
    for kind in dict.fromkeys(kind for kind, _ in tally):
        print(f"{kind}:", ", ".join(f"{tally[kind, what]} {what}" for what in ("cuts", "status 0", "claim more")))


if __name__ == "__main__":
    main()
