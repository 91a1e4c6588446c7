"""report.md: the reproducer in words, for a vendor's forum. Whatever comes from the model or a log is set as code."""

import re
from collections.abc import Iterator
from importlib.metadata import version
from string import Template

import numpy as np

from npufit.device.piece import Piece
from npufit.graph import Graph, TensorType
from npufit.graph.op_types import QDQ
from npufit.numerics.noise import OutputVerdict
from npufit.reduction.reproducer import FORMAT, Original, Reproducer
from npufit.reduction.secrets import SECRET_ROLES, originals
from npufit.reduction.vendors import VendorTemplate

_MOST_LINES, _MOST_VALUES, _MOST_NAMES = 120, 8, 12
_FAULTS = {
    "check": "Failure",
    "wrong-result": "Wrong result",
    "crash": "Crash",
    "hang": "Hang",
    "fallback": "CPU fallback",
}
_SEEN = {
    "emulator": "on the vendor's emulator, not on a board",
    "simulator": "by the vendor's compiler and simulator, not on a board",
    "board": "on a board",
    "compiler": "by the vendor's compiler; nothing was run on a board",
    "runner": "through the author's own command for running models",
    "check": "by the author's own check command",
    "person": "by the author, who tried each model by hand",
}
_HARMLESS = {
    "setting": "shapes and settings",
    "number": "round numbers",
}


def report(result: Reproducer, candidate: Piece, wrong: OutputVerdict | None, vendor: VendorTemplate) -> str:
    setup = result.setup
    types = " ".join(list(dict.fromkeys(node.op for node in result.operators))[:6])
    title = f"# {_FAULTS[result.fault]} in {_code(types)}" + (f" on {setup.device}" if setup.device else "")
    blocks = [title, _fenced(fault_in_words(result))]
    blocks.append(f"This very model was seen to fail {_SEEN[setup.platform]}. {tally_in_words(result)}")
    if result.flaky:
        blocks.append("The fault is flaky: it does not show on every run.")
    rows = _setup_rows(result, candidate.graph)
    blocks += ["## Setup", "\n".join(f"- {key}: {value}" for key, value in rows if value)]
    blocks += ["## The model", _fenced(*_graph_as_text(candidate))]
    if result.depends_on:
        blocks += ["## What the fault depends on", _fenced(*result.depends_on)]
    blocks += ["## Expected against actual", *_numbers(candidate, wrong)]
    commands = Template(vendor.commands).substitute(target=setup.target, bits=setup.bits).strip()
    blocks += ["## To reproduce", _fenced(*commands.splitlines()), vendor.remark]
    if any(node.op in QDQ for node in candidate.graph.nodes):
        blocks.append(vendor.quantized_remark)
    blocks.append("`repro.py` needs no npufit. It exits with 1 while the fault is there; its first lines say more.")
    if not vendor.tried:
        blocks.append("These commands follow the vendor's documentation, and were not run to make this report.")
    blocks += ["## Original data in these files", _fenced(*original_data_in_words(result, most=None))]
    if result.notes:
        blocks += ["## Notes", _fenced(*result.notes)]
    blocks.append(f"Made by npufit {version('npufit')}; reproducer format {FORMAT}.")
    return "\n\n".join(filter(None, blocks)) + "\n"


def fault_in_words(result: Reproducer) -> str:
    return f"{_FAULTS[result.fault]}: {result.message}" if result.message else f"{_FAULTS[result.fault]}."


def tally_in_words(result: Reproducer) -> str:
    if result.times_tried == 1:
        return "It was tried once."
    return f"It showed the fault in {result.times_shown} of {result.times_tried} tries."


def original_data_in_words(result: Reproducer, most: int | None = _MOST_NAMES) -> list[str]:
    def listed(tensors: list[Original]) -> str:
        shown = ", ".join(f"{one.name} {one.shape}" if one.shape else one.name for one in tensors[:most])
        return shown + (f" and {len(tensors) - most:,} more" if most and len(tensors) > most else "")

    sentences = []
    if secret := [one for one in result.original_data if one.role in SECRET_ROLES]:
        sentences.append(
            f"Original weights or data remain, since the fault was not seen without them: {listed(secret)}. "
            "The expected and actual outputs derive from them."
        )
    else:
        sentences.append(
            "No trained weights and no recorded data remain: all such values are synthetic, "
            "and keep only a tensor's sign and rough size."
        )
    for role, noun in _HARMLESS.items():
        if tensors := [one for one in result.original_data if one.role == role]:
            sentences.append(f"Original {noun}: {listed(tensors)}.")
    if not result.anonymized:
        names = "Node and tensor names are original."
    elif result.original_names:
        names = f"The fault was not seen without these original names: {', '.join(result.original_names[:most])}."
    else:
        names = "All node and tensor names were replaced."
    if result.custom_operators:
        names += (
            f" Custom operators keep their names and those of their attributes: {', '.join(result.custom_operators)}."
        )
    structure = "Operator types, their connections, and attributes that are shapes, axes or modes are original."
    return [*sentences, f"{structure} {names} Metadata was dropped."]


def _setup_rows(result: Reproducer, graph: Graph) -> list[tuple[str, str | None]]:
    setup = result.setup
    opsets = ", ".join(f"{domain or 'ai.onnx'} {number}" for domain, number in graph.opsets.items())
    tool = f"{setup.toolchain} {setup.version}".strip() if setup.platform != "runner" else ""
    options = " ".join(f"{key}={value}" for key, value in setup.options.items())
    return [
        ("Device", setup.device),
        ("SDK", setup.sdk and _code(setup.sdk)),
        ("Firmware", setup.firmware and _code(setup.firmware)),
        ("Toolchain", tool and _code(tool)),
        ("Options", options and _code(options)),
        ("Precision", setup.precision),
        ("Opsets", _code(opsets)),
        ("Reference", f"ONNX Runtime {version('onnxruntime')} on the CPU, with its optimiser off"),
    ]


def _graph_as_text(candidate: Piece) -> list[str]:
    graph = candidate.graph
    small = {one.name: one.array for one in originals(candidate) if one.role not in SECRET_ROLES}
    lines = [f"input   {name}: {_type(known)}" for name, known in graph.inputs.items()]
    for name in filter(graph.is_used, graph.weights):
        values = f" = {_values(small[name])}" if name in small and small[name].size <= _MOST_VALUES else ""
        lines.append(f"const   {name}: {_type(graph.type(name))}{values}")
    for node in graph.nodes:
        plain = {key: value for key, value in node.attributes.items() if isinstance(value, int | float | str | tuple)}
        settings = [f"{key}={list(value) if isinstance(value, tuple) else value}"[:200] for key, value in plain.items()]
        operands = ", ".join([*(name or "_" for name in node.inputs), *settings])
        lines.append(f"node    {node.name}: {', '.join(node.outputs)} = {node.op}({operands})")
    lines += [f"output  {name}: {_type(graph.type(name))}" for name in graph.outputs]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"... and {len(lines) - _MOST_LINES:,} more lines"]
    return lines


def _numbers(candidate: Piece, wrong: OutputVerdict | None) -> Iterator[str]:
    if candidate.expected is None:
        yield "ONNX Runtime cannot run this model, so `expected.npz` is empty. Its inputs are in `inputs.npz`."
        return
    yield "`expected.npz` holds what ONNX Runtime computes from `inputs.npz`."
    if wrong is None:
        yield "The model should build and run on the NPU, and give those values. What happens instead is at the top."
        return
    yield f"`actual.npz` holds what the device gave. {_code(wrong.name)} is wrong."
    if wrong.seen is None or not wrong.seen.expected.size:
        return
    expected, actual = (np.atleast_1d(array).astype(np.float64) for array in (wrong.seen.expected, wrong.seen.actual))
    with np.errstate(invalid="ignore"):
        errors = np.nan_to_num(np.abs(actual - expected), nan=np.inf)
    errors[np.isnan(expected) | (expected == actual)] = 0
    rows = ["| Index | Expected | Actual |", "|---|---|---|"]
    for flat in np.argsort(-errors, axis=None, kind="stable")[: min(_MOST_VALUES, np.count_nonzero(errors))]:
        index = ", ".join(str(at) for at in np.unravel_index(flat, errors.shape))
        rows.append(f"| {index} | {expected.flat[flat]:.6g} | {actual.flat[flat]:.6g} |")
    yield f"The largest errors, of {errors.size:,} values:"
    yield "\n".join(rows)
    yield "![Expected, actual and their difference](heatmap.png)"
    yield "From left to right: expected, actual and their difference, on the worst channel. Blue is negative."


def _type(known: TensorType) -> str:
    dims = "?" if known.dims is None else ",".join("?" if dim is None else str(dim) for dim in known.dims)
    return f"{known.dtype or 'sequence'}[{dims}]"


def _values(array: np.ndarray) -> str:
    return ", ".join(f"{value:.7g}" if isinstance(value, float) else str(value) for value in array.reshape(-1).tolist())


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    ticks = _ticks(text, 1)
    return f"{ticks} {_printable(text)} {ticks}" if "`" in text else f"`{_printable(text)}`"


def _fenced(*lines: str) -> str:
    text = "\n".join(map(_printable, lines))
    return f"{_ticks(text, 3)}text\n{text}\n{_ticks(text, 3)}"
