"""Compiles a graph for the HTP, runs it, and reports the result in the graph's own node names."""

import importlib.util
import os
import platform
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import onnx

from npufit.errors import InputError, SetupError, ToolchainError, first_line
from npufit.graph import Array, Graph, save
from npufit.graph.saving import undo_tidying
from npufit.rules.schema import Placement
from npufit.rules.target import Target
from npufit.text import without_colours
from npufit.toolchain.interface import OneBuildToolchain, Outcome
from npufit.toolchain.worker import Reply, Worker

_PROVIDER_OPTIONS = {"offload_graph_io_quantization": "0"}  # keeps the outer Q and DQ on the NPU
_LEVELS = {"all": "ORT_ENABLE_ALL", "basic": "ORT_ENABLE_BASIC", "none": "ORT_DISABLE_ALL"}
# -P keeps the script's own folder off the import path.
_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("worker.py")))
_BACKEND_FAILED = "SetupBackend failed"
_ALIAS = re.compile(r"npufit(\d+)node")
# Replacements that carry no trace of their source: what they are called, and the operators that they stand for.
_UNNAMED_HEIRS = (
    (re.compile(""), ("CenterCropPad", "FastGelu", "GroupNormalization", "HardSwish", "Mish", "Swish")),  # inlined
    (re.compile(r"Gelu(_token_\d+)?"), ("Erf",)),
    (re.compile(r"_if_.*"), ("If",)),
)
_ROUTINE = re.compile(r"^.*(\[W:onnxruntime|# LIBNATIVE).*$", re.MULTILINE)  # printed for every model


class _Group(msgspec.Struct):
    on_npu: bool
    nodes: list[tuple[str, str]]  # name and operator, after ONNX Runtime's own changes


class _Reply(Reply):
    groups: list[_Group] | None = None  # None when the model did not load


class _Refusal(msgspec.Struct):
    node_name: str = ""
    reason: str = ""


class _Trace(msgspec.Struct):
    unsupported_nodes: list[_Refusal] = []


class Qnn(OneBuildToolchain):
    """ONNX Runtime optimises at its default level, as it does in the user's application."""

    name = "onnxruntime-qnn"

    def __init__(self, target: Target, time_limit: float, options: Mapping[str, str]) -> None:
        """The option `optimization` sets ONNX Runtime's level; any other goes to the provider, such as `soc_model`."""
        super().__init__(time_limit)
        if importlib.util.find_spec("onnxruntime_qnn") is None:
            raise ToolchainError("Qualcomm's compiler is not installed. Add it with: pip install 'npufit[qnn]'.")
        self.platform = "emulator" if platform.machine().lower() in ("x86_64", "amd64") else "board"
        self.float_precision = target.usual_precision
        assert target.device
        self.implied_options = target.device.options
        self._options = _PROVIDER_OPTIONS | target.device.options | dict(options)
        if self.platform == "emulator":
            self.run_note = (
                f"The model was compiled for soc_model {self._options['soc_model']}, and Qualcomm's emulator ran that "
                "graph on this PC. It shows what builds and computes right; it runs no DSP code, and gives no times."
            )
        level = self._options.pop("optimization", "all")
        if level not in _LEVELS:
            raise InputError(f"The optimization level {level!r} is not known. Choose one of {', '.join(_LEVELS)}.")
        self._level = _LEVELS[level]
        self._worker: Worker[_Reply] | None = None

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None

    def _build_and_run(
        self, graph: Graph, samples: Sequence[Mapping[str, Array]], scratch: Path, dump_layers: bool
    ) -> Iterator[Outcome]:
        save(graph, scratch / "model.onnx", edit=partial(_prepare, graph))
        for number, feeds in enumerate(samples):
            for index, name in enumerate(graph.inputs):
                np.save(scratch / f"in{number}_{index}.npy", feeds[name], allow_pickle=False)
        outcome = self._ask(graph, len(samples), scratch)
        done = _samples_done(scratch)
        if outcome.status != "ok":
            done = min(done, max(0, len(samples) - 1))
        for number in range(done):
            outputs = {name: np.load(scratch / f"out{number}_{at}.npy") for at, name in enumerate(graph.outputs)}
            yield replace(outcome, status="ok", message="", signal=None, exit_status=None, outputs=outputs)
        if outcome.status != "ok" or not samples:
            yield outcome

    def _ask(self, graph: Graph, samples: int, scratch: Path) -> Outcome:
        """How the build and all its runs ended, without their outputs."""
        if self._worker is None or not self._worker.is_alive:
            self.close()
            self._worker = Worker(_COMMAND, _Reply, "The QNN provider", "Reinstall it: pip install 'npufit[qnn]'.")
            self.version = self._worker.version
        request = {
            "folder": str(scratch),
            "level": self._level,
            "options": self._options,
            "samples": samples,
            "inputs": list(graph.inputs),
            "outputs": graph.outputs,
        }
        reply, finished = self._worker.ask(request, self.time_limit, partial(_samples_done, scratch))
        if not hasattr(os, "fork"):  # without forks, a worker serves a single request
            self.close()
        log = _with_names(graph, without_colours(finished.log))
        if reply is None:
            failure = replace(finished, log=_ROUTINE.sub("", log)).failure(self.time_limit)
            assert failure is not None
            return replace(failure, log=log)
        if _BACKEND_FAILED in log:
            # The provider then leaves every node to the CPU, whose perfect results would pass for the NPU's.
            raise SetupError(
                f"The HTP backend does not start with soc_model {self._options['soc_model']}. "
                "Check that number, or reinstall the provider: pip install 'npufit[qnn]'."
            )
        message = first_line(_with_names(graph, reply.error or ""))
        if reply.groups is None:
            return Outcome("refused", message, log=log)
        placement = _placement(graph, reply.groups)
        outcome = Outcome(
            "ok",
            placement=placement,
            partitions=sum(group.on_npu for group in reply.groups),
            reasons=_reasons(graph, placement, scratch / "qnn_op_trace.json"),
            log=log,
        )
        return outcome if reply.error is None else replace(outcome, status="crash", message=message)


def _samples_done(scratch: Path) -> int:
    return sum(1 for _ in scratch.glob("done*"))


def _prepare(graph: Graph, model: onnx.ModelProto) -> None:
    undo_tidying(graph, model)
    # ONNX Runtime decorates the names of the nodes that it changes, so each gets an alias that can be found again.
    for index, node in enumerate(model.graph.node):
        node.name = f"npufit{index}node"


def _with_names(graph: Graph, text: str) -> str:
    nodes = graph.nodes
    return _ALIAS.sub(lambda found: nodes[int(found[1])].name if int(found[1]) < len(nodes) else found[0], text)


def _sources(graph: Graph, name: str) -> list[str]:
    return [graph.nodes[int(index)].name for index in _ALIAS.findall(name) if int(index) < len(graph.nodes)]


def _placement(graph: Graph, groups: list[_Group]) -> dict[str, Placement]:
    """A node that no group holds was folded, fused into another or dropped before partitioning."""
    placement: dict[str, Placement] = {node.name: "folded" for node in graph.nodes}
    for group in sorted(groups, key=lambda group: not group.on_npu):  # a node with a part on the CPU is on the CPU
        for name, _ in group.nodes:
            placement.update(dict.fromkeys(_sources(graph, name), "npu" if group.on_npu else "cpu"))
    strays = [(name, group.on_npu) for group in groups for name, _ in group.nodes if not _ALIAS.search(name)]
    for stray_name, ops in _UNNAMED_HEIRS:
        sides = {on_npu for name, on_npu in strays if stray_name.fullmatch(name)}
        gone = [op.name for op in graph.ops() if op.type in ops and placement[op.name] == "folded"]
        if sides == {True}:
            placement.update(dict.fromkeys(gone, "npu"))
        elif sides:  # with several candidates and parts on both sides, nothing says whose part is on the CPU
            placement.update(dict.fromkeys(gone, "cpu" if len(gone) == 1 or sides == {False} else "unknown"))
    return placement


def _reasons(graph: Graph, placement: Mapping[str, Placement], path: Path) -> dict[str, str]:
    """The trace can list compiled nodes as unsupported, so it is believed only about nodes on the CPU."""
    try:
        trace = msgspec.json.decode(path.read_bytes(), type=_Trace)
    except (OSError, msgspec.DecodeError):
        return {}
    return {
        name: first_line(_with_names(graph, refusal.reason))
        for refusal in trace.unsupported_nodes
        for name in _sources(graph, refusal.node_name)
        if placement[name] == "cpu"
    }
