"""What a vendor needs to run a reproducer without npufit: commands, inputs in its format, and a script."""

import json
import tomllib
from collections.abc import Mapping
from functools import cache
from importlib import resources
from pathlib import Path
from string import Template
from typing import Literal

import msgspec
import numpy as np

from npufit.device.piece import Piece, is_plain_array
from npufit.graph import Graph
from npufit.graph.op_types import QDQ
from npufit.numerics.data.arrays import write_npz
from npufit.numerics.grids import stated_grid
from npufit.reduction.result import ReduceResult, Setup
from npufit.rules.target import Target
from npufit.toolchain.process import COMMAND_PIECE
from npufit.toolchain.seam import DEFAULT_TIME_LIMIT

_BITS = {"float32": 32, "int16": 16}
_TEMPLATES = resources.files(__package__) / "templates"


class Vendor(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    commands: str
    device: str
    inputs: Literal["npz", "concatenated", "indexed"] = "npz"
    remark: str = ""
    quantized_remark: str = ""  # for a model with Q/DQ nodes
    tried: bool = False  # whether these commands have been run against the vendor's tools


@cache
def _vendors() -> dict[str, Vendor]:
    return msgspec.convert(tomllib.loads((_TEMPLATES / "vendors.toml").read_text("utf-8")), dict[str, Vendor])


def vendor_of(target: Target) -> Vendor:
    return _vendors().get(target.family_name, _vendors()["other"])


def commands(vendor: Vendor, setup: Setup) -> str:
    return Template(vendor.commands).substitute(target=setup.target, bits=_bits(setup)).strip()


def remarks(vendor: Vendor, graph: Graph) -> list[str]:
    return [vendor.remark, vendor.quantized_remark if _has_qdq(graph) else ""]


def write_inputs(vendor: Vendor, candidate: Piece, folder: Path) -> None:
    arrays = list(filter(is_plain_array, candidate.feeds.values()))
    if vendor.inputs == "concatenated":
        (folder / "inputs.bin").write_bytes(b"".join(array.tobytes() for array in arrays))
    elif vendor.inputs == "indexed":
        write_npz(folder / "validation_inputs.npz", {f"m_inputs_{at}": array for at, array in enumerate(arrays, 1)})


def script(vendor: Vendor, candidate: Piece, result: ReduceResult, tolerances: Mapping[str, float]) -> str:
    """Names from the model reach it only inside one JSON string."""
    graph, outputs = candidate.graph, []
    for name in graph.outputs:
        grid = stated_grid(graph, name)
        dtype = graph.type(name).dtype
        # A device may hand back the codes of an output that the model dequantises.
        is_coded = grid is not None and grid.axis is None and dtype is not None and np.issubdtype(dtype, np.floating)
        scale, zero = (grid.step, int(grid.zero_point)) if grid and is_coded else (0, 0)
        outputs.append({"name": name, "tolerance": tolerances.get(name, 0.0), "scale": scale, "zero_point": zero})
    facts = {
        "fault": result.fault,
        "outputs": outputs,
        "options": result.setup.options,
        "bits": _bits(result.setup),
        "quantized": _has_qdq(graph),
        "flaky": result.flaky,
        "time_limit": result.setup.time_limit or DEFAULT_TIME_LIMIT,
    }
    template = Template((_TEMPLATES / "repro.py.txt").read_text("utf-8"))
    return template.substitute(
        facts=repr(json.dumps(facts)), piece=repr(COMMAND_PIECE.pattern), device=vendor.device.strip()
    )


def _has_qdq(graph: Graph) -> bool:
    return any(node.op in QDQ for node in graph.nodes)


def _bits(setup: Setup) -> int:
    return _BITS.get(setup.precision or "", 8)
