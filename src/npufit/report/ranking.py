"""The ranking of several targets, in the document of `check`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from npufit.prediction.ranking import Prospect
from npufit.report.document import Alarm, Content, Section, Table, Text
from npufit.report.words import some

_HEADER = ("rank", "target", "after", "right", "fits", "ms", "range", "basis")
_ANSWERS = {True: "yes", None: "?", False: Alarm("NO")}
_METHOD = "Ranked by right, fits and time after fixing and quantising. Accuracy was not measured."


def ranking_section(ranking: Sequence[Prospect], labels: Sequence[str]) -> Section:
    """`labels` name the checks."""
    if not ranking:
        return Section([])
    names = [labels[one.check] for one in ranking]
    parts: list[Content] = [
        _verdict(ranking, names),
        Text(_METHOD, "faint"),
        Table(_HEADER, list(map(_row, ranking, names)), is_flush=True),
        *_open_orders(ranking),
        *_causes(ranking, names),
    ]
    return Section(parts)


def _verdict(ranking: Sequence[Prospect], names: Sequence[str]) -> Text:
    best = ranking[0]
    if not best.is_usable:
        return Text("On none is the model predicted to be right and to fit, even after fixing and quantising.", "bad")
    if best.overlaps:
        rivals = some([names[rank - 1] for rank in best.overlaps], 3)
        return Text(f"First by the estimate: {names[0]}, but {rivals} may be as fast.", "strong")
    return Text(f"First by the estimate: {names[0]}.", "strong")


def _row(one: Prospect, name: str) -> tuple[object, ...]:
    if not one.takes_model:
        return one.rank, name, *"-" * (len(_HEADER) - 2)
    estimate = one.estimate
    right = "yes*" if one.right and one.doubts else _ANSWERS[one.right]
    span = "-".join(map(_number, estimate.ms_range)) if estimate.ms_range else "?"
    facts = right, _ANSWERS[estimate.fits], "?" if estimate.ms is None else _number(estimate.ms), span, estimate.basis
    return one.rank, name, one.step or "as it is", *facts


def _number(ms: float) -> str:
    return f"{ms:.0f}" if ms >= 10 else f"{round(ms, 3):.2g}"


def _open_orders(ranking: Sequence[Prospect]) -> Iterator[Text]:
    """The longest runs of ranks in which every range overlaps every other."""
    runs: list[tuple[int, int]] = []
    for one in ranking:
        last = one.rank
        while last < len(ranking) and set(range(one.rank, last + 1)) <= set(ranking[last].overlaps):
            last += 1
        if last > one.rank and (not runs or last > runs[-1][1]):
            runs.append((one.rank, last))
    if runs:
        spans = ", ".join(f"{first} {'and' if last == first + 1 else 'to'} {last}" for first, last in runs)
        is_timed = all(one.estimate.ms_range for one in ranking if one.overlaps)
        why = "their ranges overlap" if is_timed else "times need static shapes, which --shape may give"
        yield Text(f"The order is not known among ranks {spans}: {why}.", "warn")


def _causes(ranking: Sequence[Prospect], names: Sequence[str]) -> Iterator[Text]:
    holders: dict[tuple[str, str], list[str]] = defaultdict(list)
    for one, name in zip(ranking, names):
        if one.cause:
            holders["", one.cause if one.takes_model else f"Nothing would run on the NPU. {one.cause}"].append(name)
        if one.faults and one.takes_model:
            holders["", f"No cure is known for {some(one.faults, 3)}."].append(name)
        if one.right and one.doubts and one.takes_model:
            holders["* ", f"{some(one.doubts, 3)} may harm the result."].append(name)
    for (mark, cause), held in holders.items():
        yield Text(f"{mark}{some(held, 3)}: {cause}")
