"""Counts, lists, sizes and shares as people write them."""

from collections import Counter
from collections.abc import Iterable, Sequence

from npufit.text import size as size


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith(("s", "sh", "ch")) else "s")


def some(names: Sequence[str], shown: int = 4) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")


def percent(share: float) -> str:
    """Never rounds to all or nothing, which would hide the very thing that the user is looking for."""
    if 0.999 < share < 1 - 1e-12:
        return ">99.9%"
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}".replace(".0", "")


def tally(names: Iterable[str]) -> list[str]:
    """How many there are of each, the most common first: "3 Conv", "1 Add"."""
    return [f"{number} {name}" for name, number in Counter(names).most_common()]


def cut_short(name: str, length: int = 60) -> str:
    """Converters join the names of all that they fused with semicolons."""
    first = name.partition(";")[0][:length]
    return name if first == name else f"{first}.."
