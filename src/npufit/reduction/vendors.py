"""What a vendor needs to run a reproducer without npufit: commands, inputs in its format, and a script."""

import json
from collections.abc import Mapping
from pathlib import Path
from string import Template

import msgspec
import numpy as np

from npufit.device.piece import Piece
from npufit.files import read_text
from npufit.graph.op_types import QDQ
from npufit.numerics.precision import stated_params
from npufit.plugins import vendors
from npufit.reduction.reproducer import Reproducer
from npufit.rules.catalog import read_toml
from npufit.rules.target import Target
from npufit.toolchain.interface import DEFAULT_TIME_LIMIT
from npufit.toolchain.process import COMMAND_PIECE

_TEMPLATES = Path(__file__).with_name("templates")


class VendorTemplate(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How one family's own tools build and run a reproducer."""

    commands: str  # $target is the chip, and $bits the width that it computes in
    remark: str = ""
    quantized_remark: str = ""  # for a model with Q/DQ nodes
    tried: bool = False  # whether these commands have been run against the vendor's tools
    code: str = ""  # from the .py.txt beside it: run_on_device(feeds, scratch), which returns the outputs in order


def template_of(target: Target) -> VendorTemplate:
    """The family's reproducers/FAMILY.toml, or else one that asks for the user's own command."""
    own = target.vendor.folder / "reproducers" / f"{target.family_name}.toml" if target.vendor else None
    path = own if own and own.is_file() else _TEMPLATES / "other.toml"
    return msgspec.structs.replace(read_toml(path, VendorTemplate), code=read_text(path.with_suffix(".py.txt")))


def script(vendor: VendorTemplate, candidate: Piece, result: Reproducer, tolerances: Mapping[str, float]) -> str:
    """Names from the model reach it only inside one JSON string."""
    graph, outputs = candidate.graph, []
    for name in graph.outputs:
        quant = stated_params(graph, name)
        dtype = graph.type(name).dtype
        # A device may hand back the integer values of an output that the model dequantises.
        is_quantized = (
            quant is not None and quant.axis is None and dtype is not None and np.issubdtype(dtype, np.floating)
        )
        scale, zero = (quant.step, int(quant.zero_point)) if quant and is_quantized else (0, 0)
        outputs.append({"name": name, "tolerance": tolerances.get(name, 0.0), "scale": scale, "zero_point": zero})
    facts = {
        "fault": result.fault,
        "outputs": outputs,
        "output_keys": [key for one in vendors() for key in one.output_keys],
        "options": result.setup.options,
        "bits": result.setup.bits,
        "quantized": any(node.op in QDQ for node in graph.nodes),
        "flaky": result.flaky,
        "time_limit": result.setup.time_limit or DEFAULT_TIME_LIMIT,
    }
    template = Template((_TEMPLATES / "repro.py.txt").read_text("utf-8"))
    return template.substitute(
        facts=repr(json.dumps(facts)), piece=repr(COMMAND_PIECE.pattern), device=vendor.code.strip()
    )
