"""A boundary in the words of the vendor's own tools, ready to paste."""

import shlex

from msgspec import Struct

from npufit.graph import Graph, Tensor
from npufit.graph.features.files import file_tensor
from npufit.prediction.boundary import Boundary
from npufit.rules.schema import CutOption
from npufit.rules.target import Target


class VendorOption(Struct, omit_defaults=True):
    purpose: str
    text: str | None  # None when the option cannot name these nodes or tensors
    caveat: str = ""


def cut_options(graph: Graph, boundary: Boundary, target: Target) -> list[VendorOption]:
    """For the user's own file, if `graph` was imported from one."""
    graph, family = graph.as_in_file(), target.family
    options = (one for one in family.cut_option if graph.format in (one.formats or family.formats))
    options = (one for one in options if target.has_sdk(one.sdk))
    return [_filled(option, graph, boundary) for option in options] if boundary.tail else []


def _filled(option: CutOption, graph: Graph, boundary: Boundary) -> VendorOption:
    names = boundary.tensors
    if option.lists == "head_output_positions":
        held = {name: file_tensor(Tensor(graph, name)) for name in names}
        if inner := [name for name, one in held.items() if one is None]:
            return _unusable(option, f"{inner[0]!r} lies within an operator of your file")
        names = list(dict.fromkeys(str(one.position) for one in held.values() if one))
    elif option.lists == "tail_nodes" and (file := graph.shown_file):
        names = list(dict.fromkeys(one.name for node in boundary.tail if (one := file.operator_of.get(node.name))))
    elif option.lists == "tail_nodes":
        given = graph.source.given_names
        names = list(dict.fromkeys(given.get(node.name, node.name) for node in boundary.tail))
        in_head = {given.get(node.name, node.name) for node in boundary.head}
        if shared := [name for name in names if name in in_head]:
            return _unusable(option, f"a node on each side of the cut is called {shared[0]!r}")
    for name in names:
        if not name.isprintable() or any(character in name for character in option.cannot_hold):
            return _unusable(option, f"its comma-separated list cannot hold the name {name!r}")
    joined = ",".join(names)
    quoted = shlex.quote(joined) if option.quoting == "shell" else repr(joined)
    return VendorOption(option.purpose, option.template.replace("{names}", quoted), option.caveat)


def _unusable(option: CutOption, cause: str) -> VendorOption:
    return VendorOption(option.purpose, None, f"Not possible here: {cause}. Use the files of `npufit split` instead.")
