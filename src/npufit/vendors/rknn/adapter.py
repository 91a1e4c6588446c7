"""Builds a graph with RKNN-Toolkit2, runs it on the toolkit's simulator, and reports in the graph's own names."""

import ast
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from npufit.errors import InputError, SetupError, ToolchainError, first_line
from npufit.graph import Array, Graph, save
from npufit.graph.rename import renamed_graph
from npufit.graph.runtime import RunError
from npufit.numerics import reference
from npufit.rules.target import Target
from npufit.text import without_colours
from npufit.toolchain.build import ReadOutcome
from npufit.toolchain.interface import OneBuildToolchain, Outcome
from npufit.toolchain.process import Finished
from npufit.toolchain.programs import Samples, calibration_samples, find_program, in_own_shape
from npufit.toolchain.worker import Reply, Worker
from npufit.vendors.rknn import console, vendor

_SETUP = "Make its environment as docs/rockchip.md says, and set NPUFIT_RKNN_PYTHON to the python in it."
_SLACK_SECONDS = 30.0  # the worker ends a fork that hangs. Only if it does not is the worker itself ended
_ALIAS = re.compile(r"npufit(\d+)name")
_FAILED_RULE = re.compile(r"^Rule: (\w+)$", re.MULTILINE)
_COMPLAINT = re.compile(r"^E (?:config|load_onnx|build|init_runtime|inference): (?!Traceback)(.+)$", re.MULTILINE)
_EXCEPTION = re.compile(r"^(?:\w+\.)*(\w*(?:Error|Exception|Fail|Argument|Graph|Implemented)\b.*)$", re.MULTILINE)
_ROUTINE = re.compile(r"^(?:[DIW] |compress=|E RKNN: \S+ Unkown op target).*$", re.MULTILINE)
_CLOCK = re.compile(r"^E RKNN: \[[\d:.]+\] ", re.MULTILINE)  # the same failure must read the same each time
_QUANTIZING = ("QuantizeLinear", "DequantizeLinear")


class _Reply(Reply):
    timed_out: bool = False


class _Aliases:
    """The toolkit makes file names of tensors' names, and its tables cannot hold every character. So it sees ours."""

    def __init__(self) -> None:
        self._aliases: dict[str, str] = {}

    def of(self, name: str) -> str:
        return self._aliases.setdefault(name, f"npufit{len(self._aliases)}name")

    def undone(self, text: str) -> str:
        names = [" ".join(name.split()) for name in self._aliases]
        return _ALIAS.sub(lambda found: names[int(found[1])] if int(found[1]) < len(names) else found[0], text)


class Rknn(OneBuildToolchain):
    name = console.TOOL
    platform = "simulator"

    def __init__(self, target: Target, time_limit: float, options: Mapping[str, str]) -> None:
        """Options that are not ours go to RKNN.config."""
        super().__init__(time_limit)
        self.float_precision = target.precision or target.usual_precision
        if self.float_precision == "float32":
            raise InputError("Rockchip's NPUs do not compute in float32. Choose --precision float16, int16 or int8.")
        named = options.get("python") or os.environ.get("NPUFIT_RKNN_PYTHON")
        if not named:
            raise ToolchainError(f"RKNN-Toolkit2 is not set up. {_SETUP}")
        self._python = find_program([named, Path(named, "bin", "python")], f"{named} is no Python that can be run.")
        self._calibration = options.get("calibration")
        self._config: dict[str, Any] = {"target_platform": target.name}
        self._config |= {"quantized_dtype": "w16a16i_dfp"} if target.precision == "int16" else {}
        self._config |= {key: _typed(key, text) for key, text in options.items() if key not in vendor.private_options}
        self._worker: Worker[_Reply] | None = None

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None

    def _build_and_run(self, graph: Graph, samples: Samples, scratch: Path, dump_layers: bool) -> Iterator[Outcome]:
        aliases, quantizes = _Aliases(), self.float_precision != "float16" and not _is_quantized(graph)
        feeds_scalars = (bool(samples) or quantizes) and any(known.dims == () for known in graph.inputs.values())
        save(
            renamed_graph(graph, aliases.of),
            scratch / "model.onnx",
            edit=_widen_scalar_inputs if feeds_scalars else None,
        )
        _write_samples(graph, samples, scratch, "in")
        if quantizes:
            lines = _write_samples(graph, calibration_samples(graph, samples, self._calibration), scratch, "frame")
            (scratch / "dataset.txt").write_text("\n".join(lines))
        request = {
            "dataset": "dataset.txt" if quantizes else None,
            "samples": len(samples),
            "inputs": len(graph.inputs),
        }
        finished = self._ask(request | {"config": _with_aliases(self._config, graph, aliases)}, scratch)
        log = aliases.undone(finished.log)
        failure = self._failure(replace(finished, log=log), scratch, aliases)
        reading = console.read_log("the log", log) if (scratch / "built").exists() else None
        if reading:
            reading.build.gap = None
        if failure is None and not (reading and reading.build.built):
            raise ToolchainError(f"RKNN-Toolkit2 {self.version} printed no table of layers that npufit can read.")
        built = ReadOutcome.of(graph, Outcome("ok", log=log), reading)
        done = min(_samples_done(scratch), len(samples) - (failure is not None))
        kept = [name for name in graph.outputs if reading and " ".join(name.split()) in reading.outputs]
        for number in range(done):
            yield replace(built, outputs=_outputs(graph, kept, samples[number], scratch, number))
        if failure:
            yield ReadOutcome.of(graph, failure, reading)
        elif not samples:
            yield built

    def _ask(self, request: dict[str, Any], scratch: Path) -> Finished:
        if self._worker is None or not self._worker.is_alive:
            self.close()
            self._worker = Worker(
                [self._python, "-u", Path(__file__).with_name("worker.py")], _Reply, self.name, _SETUP
            )
            self.version = self._worker.version
        request |= {"folder": str(scratch), "time_limit": self.time_limit}
        reply, finished = self._worker.ask(request, self.time_limit + _SLACK_SECONDS, partial(_samples_done, scratch))
        log = without_colours(finished.log).replace(f"{scratch}/", "").replace("\r", "\n")
        return Finished(None if reply and reply.timed_out else finished.status, log)

    def _failure(self, finished: Finished, scratch: Path, aliases: _Aliases) -> Outcome | None:
        log = finished.log
        if died := replace(finished, log=_CLOCK.sub("", _ROUTINE.sub("", log))).failure(self.time_limit):
            return replace(died, log=log)
        if not (scratch / "error").exists():
            return None
        error = aliases.undone((scratch / "error").read_text("utf-8")).replace(f"{scratch}/", "")
        complaint, exceptions = _COMPLAINT.search(log), _EXCEPTION.findall(error)
        message = first_line(complaint[1] if complaint else exceptions[-1] if exceptions else error)
        if not (scratch / "configured").exists():
            raise InputError(f"RKNN.config refuses the chip or a --tool-option: {first_line(message, 200)}")
        if "not support do_quantization = False" in message:
            raise SetupError(f"The {self._config['target_platform']} has no float16. Add --precision int8.")
        if rule := _FAILED_RULE.search(log):
            message = f"Its rule {rule[1]} fails with {message}"
        is_refusal = complaint and not rule and not (scratch / "built").exists()
        return Outcome("refused" if is_refusal else "crash", message, log=log)


def _typed(key: str, text: str) -> Any:
    """A Python literal, or else text. Rules to disable can also be listed with commas."""
    with suppress(ValueError, SyntaxError):
        if not isinstance(value := ast.literal_eval(text), (bytes, set, complex, type(...))):
            return value
    if key == "disable_rules":
        return [rule.strip() for rule in text.split(",") if rule.strip()]
    return {"true": True, "false": False}.get(text, text)


def _with_aliases(config: dict[str, Any], graph: Graph, aliases: _Aliases) -> dict[str, Any]:
    """The keys of op_target are tensors or types of operator."""
    if not isinstance(places := config.get("op_target"), dict):
        return config
    return config | {"op_target": {aliases.of(key) if key in graph.types else key: to for key, to in places.items()}}


def _is_quantized(graph: Graph) -> bool:
    return any(node.op in _QUANTIZING or node.op.startswith("QLinear") for node in graph.nodes)


def _widen_scalar_inputs(model: onnx.ModelProto) -> None:
    """The compiler takes an input with no axes, but the simulator cannot be fed one."""
    body = model.graph
    body.initializer.append(onnx.numpy_helper.from_array(np.zeros(0, np.int64), "no_axes"))
    for value in (value for value in body.input if not value.type.tensor_type.shape.dim):
        body.node.insert(0, onnx.helper.make_node("Reshape", [f"wide_{value.name}", "no_axes"], [value.name]))
        value.name = f"wide_{value.name}"
        value.type.tensor_type.shape.dim.add(dim_value=1)


def _write_samples(graph: Graph, samples: Samples, scratch: Path, stem: str) -> list[str]:
    """Returns a line for each sample, with the names of its files."""
    lines = []
    for number, feeds in enumerate(samples):
        files = [f"{stem}{number}_{index}.npy" for index in range(len(graph.inputs))]
        for file, name in zip(files, graph.inputs):
            np.save(scratch / file, np.atleast_1d(feeds[name]), allow_pickle=False)
        lines.append(" ".join(files))
    return lines


def _samples_done(scratch: Path) -> int:
    return sum(1 for _ in scratch.glob("done*"))


def _outputs(graph: Graph, kept: list[str], feeds: Mapping[str, Array], scratch: Path, number: int) -> dict[str, Array]:
    """The simulator returns those that are `kept`, in order and without names."""
    files = sorted(scratch.glob(f"out{number}_*.npy"), key=lambda path: int(path.stem.partition("_")[2]))
    if len(files) != len(kept):
        raise ToolchainError(f"RKNN's simulator returned {len(files)} outputs, where its table names {len(kept)}.")
    outputs = {name: in_own_shape(graph, name, np.load(file)) for name, file in zip(kept, files)}
    return outputs | _dropped_outputs(graph, outputs, feeds) if len(kept) < len(graph.outputs) else outputs


def _dropped_outputs(graph: Graph, outputs: Mapping[str, Array], feeds: Mapping[str, Array]) -> dict[str, Array]:
    """The compiler drops an output that is a constant, an input, or another output once more."""
    try:
        expected = reference.run(graph, feeds)
    except RunError:
        return {}
    found = {}
    for name in (name for name in graph.outputs if name not in outputs):
        values = expected[name]
        twins = (one for one in outputs if outputs[one].size == values.size == expected[one].size)
        if twin := next((one for one in twins if np.array_equal(expected[one].ravel(), values.ravel())), None):
            found[name] = outputs[twin].reshape(values.shape)
        elif graph.type(name).shape is not None and (
            name not in graph.producers
            or graph.is_constant(graph.producers[name])
            or any(np.array_equal(one.ravel(), values.ravel()) for one in feeds.values())
        ):
            found[name] = values
    return found
