"""The toolchain's word beside the prediction, as text. Each line says which of the two it rests on."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from npufit.confirmation.findings import witness
from npufit.confirmation.result import ConfirmedNode, ConfirmedResult, LogResult, OutputCheck
from npufit.prediction.answers import all_findings
from npufit.report.findings import (
    PLACES,
    Group,
    grouped_findings,
    print_groups,
    print_notes,
    right_answer,
    target_label,
    whole_answer,
)
from npufit.report.terminal import Tone, count, percent, say, some, table
from npufit.toolchain.account import Account, NpuLayer, Step

_MAX_ROWS = 25
_SLOWEST_LAYERS = 5


def print_confirmed(result: ConfirmedResult, *, verbose: bool = False) -> None:
    account = result.toolchain
    nodes = [node for node in result.nodes if isinstance(node, ConfirmedNode)]
    operators = [node for node in nodes if not node.wrapper and {node.predicted, node.placement} != {"folded"}]
    has_failure = False in (result.whole, result.right) or result.right_because == "not-compared"
    _print_source(account, has_failure=has_failure, has_spoken=result.claim == "confirmed")
    if result.target:
        say(f"Predicted for {target_label(result)}", "faint")
    say(*_whole(result, operators))
    say(*_right(result))
    _print_disagreements(result, operators, verbose)
    _print_nodes(account, nodes if verbose else operators, verbose)
    print_groups(grouped_findings(result), verbose=verbose)
    _print_measurements(account, verbose)
    if result.outputs:
        say()
    for output in result.outputs[: None if verbose else _MAX_ROWS]:
        say(*_output(output), label="Output: ")
    print_notes([*_harmless(account), *result.notes])


def print_log(result: LogResult, *, verbose: bool = False) -> None:
    account = result.toolchain
    _print_source(account, has_failure=result.whole is False or any(finding.fails for finding in result.findings))
    if result.whole is None:
        say("The log does not show whether the model runs whole.", "warn")
    else:
        parts = "" if result.partitions is None else f" {count(result.partitions, 'NPU partition')}."
        answer = "Whole: nothing falls back to the CPU." if result.whole else "Not whole."
        say(answer + parts, "good" if result.whole else "bad")
    if any(finding.fails and finding.kind != "fallback" for finding in result.findings):
        say("Not right: the log shows a failure or a wrong result.", "bad")
    elif account.built:
        say("The build reached its end.")
    if account.counts:
        totals = (f"{number:,} {PLACES.get(what, what)}" for what, number in account.counts.items())
        say(", ".join(totals), label="Totals: ")
    if result.whole is None and result.partitions is not None:
        say(str(result.partitions), label="NPU partitions: ")
    if kinds := Counter(step.op for step in account.steps if isinstance(step, NpuLayer)):
        named = ", ".join(f"{number} {op}" for op, number in kinds.most_common() if op)
        say(f"{kinds.total():,}" + (f" ({named})" if named else ""), label="Layers on the NPU: ")
    steps = [step for step in account.steps if verbose or step.placement != "npu"]
    rows = [
        (one.label, one.placement, one.op, _cost(account, one.milliseconds, one.cycles), _about(one)) for one in steps
    ]
    _print_rows(("step", "confirmed", "op", "time", "about"), rows, verbose)
    print_groups((Group([finding], []) for finding in result.findings), verbose=verbose)
    _print_measurements(account, verbose)
    print_notes([*_harmless(account), *result.notes])


def _print_source(account: Account, *, has_failure: bool, has_spoken: bool = True) -> None:
    """A reader takes "Confirmed" for a pass, so it never heads a failure."""
    heading = "Nothing is confirmed by" if not has_spoken else "Checked with" if has_failure else "Confirmed by"
    say(f"{'Read from a partial log of' if account.gap else heading} {witness(account)}", "strong")
    if account.files:
        build = f"; a build of {account.model}" if account.model else ""
        say(some(account.files, 3) + build, "faint", label="Read: ")


def _whole(result: ConfirmedResult, operators: list[ConfirmedNode]) -> tuple[str, Tone]:
    text, tone = whole_answer(result)
    placed = sum(node.confirmed is not None for node in operators)
    if any(finding.rule == "toolchain-fallback-unnamed" for finding in result.findings):
        named = sum(node.confirmed == "cpu" for node in operators)
        parts = "" if result.toolchain.partitions is None else f"{count(result.partitions, 'NPU partition')}, "
        return f"Not whole: {parts}{count(named, 'named operator')} and some unnamed on the CPU.", "bad"
    if placed == len(operators) or result.whole is None:
        return text, tone
    if not placed:
        return f"{text} That is only predicted.", "warn" if tone == "good" else tone
    return f"{text} The toolchain places {placed:,} of the {len(operators):,} operators; the rest are predicted.", tone


def _right(result: ConfirmedResult) -> tuple[str, Tone]:
    """As for a prediction, but it says what the toolchain itself has shown, and on how many samples."""
    kinds = {one.kind for one in all_findings(result) if one.fails and one.origin in ("message", "toolchain")}
    samples = count(result.samples, "sample")
    if "crash" in kinds:
        return "Not right: the toolchain fails, or warns that the board will.", "bad"
    if "wrong-result" in kinds:
        seen = f", in a run of {samples}" if result.samples else ""
        return f"Not right: the toolchain's output shows a wrong result{seen}.", "bad"
    if result.outputs and result.right_because == "outputs-agree":
        return f"Right on {samples}: the outputs match ONNX Runtime within noise.", "good"
    if result.outputs and result.right_because == "outputs-noisy":
        worst = max(result.outputs, key=lambda one: (not one.within_noise, bool(one.remark), one.error))
        return f"Usable on {samples}, but {worst.name} {worst.remark or 'is beyond the usual noise'}.", "warn"
    return right_answer(result)


def _output(output: OutputCheck) -> tuple[str, Tone]:
    if output.usable is None:
        return f"{output.name} {output.remark}", "warn"
    noise = "within noise" if output.within_noise else "beyond noise"
    use = "" if output.usable else f", {'but' if output.within_noise else 'and'} not usable"
    remark = f". It {output.remark}" if output.remark else ""
    tone: Tone = "bad" if not output.usable else "plain" if output.within_noise and not remark else "warn"
    return f"{output.name} is {output.error:.2%} from ONNX Runtime, {noise}{use}{remark}", tone


def _print_disagreements(result: ConfirmedResult, operators: list[ConfirmedNode], verbose: bool) -> None:
    compared = [node for node in operators if node.basis == "stated" and node.predicted != "unknown"]
    if not result.disagreements:
        if compared:
            say(f"No disagreement with the prediction, on {count(len(compared), 'operator')} placed for certain.")
        return
    say()
    say(f"{count(len(result.disagreements), 'disagreement')} with the prediction; the toolchain's word counts", "warn")
    for one in result.disagreements[: None if verbose else _MAX_ROWS]:
        rules = f" ({', '.join(one.rules)})" if one.rules else ""
        where = f"{count(len(one.nodes), 'node')} ({some(one.nodes, 3)})" if one.nodes[1:] else one.node or "model"
        say(f"{where}: {one.message}{rules}", indent=2)
    if len(result.disagreements) > _MAX_ROWS and not verbose:
        say(f"and {len(result.disagreements) - _MAX_ROWS} more; --verbose shows all", "faint", 2)


def _print_nodes(account: Account, nodes: list[ConfirmedNode], verbose: bool) -> None:
    """Those that either side puts off the NPU, the dearest first."""
    if not verbose:
        nodes = [node for node in nodes if {node.predicted, node.placement} & {"cpu", "gpu", "hybrid"}]
        nodes.sort(key=lambda node: (-(node.milliseconds or 0), node.placement != "cpu"))
    rows = [_node_row(account, node) for node in nodes]
    loose = [step for step in account.steps if step.placement in ("cpu", "hybrid") and not step.nodes]
    rows += [
        ("", step.placement, step.op, _cost(account, step.milliseconds, step.cycles), f"?  [{step.label}]")
        for step in loose
    ]
    _print_rows(("predicted", "confirmed", "op", "time", "node"), rows, verbose)


def _node_row(account: Account, node: ConfirmedNode) -> tuple[str, ...]:
    confirmed = (node.confirmed or "-") + (" (likely)" if node.basis == "likely" else "")
    details = "; ".join(filter(None, (_span(node.steps), node.reason)))
    name = f"{node.name}  [{details}]" if details else node.name
    return node.predicted, confirmed, node.op, _cost(account, node.milliseconds, node.cycles), name


def _span(labels: list[str]) -> str:
    return f"{labels[0]} .. {labels[-1].rpartition(' ')[2]}" if len(labels) > 1 else "".join(labels)


def _print_rows(header: tuple[str, ...], rows: Sequence[tuple[str, ...]], verbose: bool) -> None:
    if not rows:
        return
    say()
    shown = rows[: None if verbose else _MAX_ROWS]
    used = [column for column in range(len(header)) if any(row[column] for row in shown)]
    table([header[column] for column in used], [[row[column] for column in used] for row in shown])
    if len(shown) < len(rows):
        left = Counter(row[2] for row in rows[len(shown) :])
        say(f"and {some([f'{n} {op}' for op, n in left.most_common()], 8)}; --verbose shows all", "faint", 2)


def _about(step: Step) -> str:
    name = "" if step.name == step.label else step.name
    return "; ".join(filter(None, (some(step.tensors, 2) or name, "in float" if step.in_float else "", step.reason)))


def _cost(account: Account, milliseconds: float | None, cycles: int | None) -> str:
    if milliseconds is None:
        return f"{cycles:,} cycles" if cycles else ""
    share = f" {percent(milliseconds / account.milliseconds)}" if account.milliseconds else ""
    return f"{milliseconds:.3f} ms{share}"


def _print_measurements(account: Account, verbose: bool) -> None:
    timed = [step for step in account.steps if step.milliseconds or step.cycles]
    if timed or account.accuracy:
        say()
    if timed and account.milliseconds:
        spent: dict[str, float] = defaultdict(float)
        for step in timed:
            spent[step.placement] += step.milliseconds or 0
        shares = (f"{PLACES.get(place, place)} {_cost(account, time, None)}" for place, time in spent.items())
        say(f"{account.milliseconds:g} ms an inference: {', '.join(shares)}", label="Time: ")
    layers = [step for step in timed if step.label.startswith("layer")]
    layers.sort(key=lambda step: -(step.cycles or step.milliseconds or 0))
    if layers:
        say("Slowest layers on the NPU:")
        rows = [
            (one.label, _cost(account, one.milliseconds, one.cycles), some(one.nodes) or _about(one)) for one in layers
        ]
        table(("step", "time", "node"), rows[: None if verbose else _SLOWEST_LAYERS])
    for output in account.accuracy:
        metrics = ", ".join(f"{name} {value:.6g}" for name, value in output.metrics.items())
        say(f"{output.output}: {metrics}", label="Accuracy: ")


def _harmless(account: Account) -> list[str]:
    return [f'"{message.text}" {message.meaning}' for message in account.messages if message.kind is None]
