"""What a front end knows of a file that is not ONNX. Code behind the loader goes by this, and never by the format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from npufit.graph.node import Array
from npufit.graph.quantization import QuantParams

if TYPE_CHECKING:
    from npufit.graph.structure import Graph

# Of a node that stands for an operator which ONNX cannot express. Only a CPU runs it, and ONNX Runtime does not.
OPAQUE_DOMAIN = "npufit.opaque"

ONNX = "onnx"  # the format of every graph that has no `Imported`


class FileOperator(NamedTuple):
    """An operator as the user's file has it."""

    position: int
    type: str  # in the format's own spelling, such as CONV_2D
    name: str  # of its first result
    nodes: tuple[str, ...]  # ours that compute it, without Q/DQ and layout nodes; the first one has its `name`
    activation: str = ""  # fused into it, and then the last of `nodes` unless the result's range implies it
    why_opaque: str = ""  # set if its one node is of OPAQUE_DOMAIN


class FileTensor(NamedTuple):
    """Where our graph holds one of the file's run-time tensors."""

    position: int
    ours: str  # in real values, so after its DQ. An integer output of the model has no DQ, and is its integers
    axes: tuple[int, ...] | None = None  # ours.transpose(axes) has the file's layout; None if it has that already
    quant: QuantParams | None = None


@dataclass(frozen=True)
class Imported:
    """Holds for the graph exactly as it was loaded. A graph that will be saved is ONNX, and has none."""

    format: str  # the value of the feature model.format
    title: str  # as users spell the format
    file: Path
    operators: Sequence[FileOperator]
    tensors: Mapping[str, FileTensor]  # by the file's name, made unique
    layout_nodes: frozenset[str]  # Transposes and Reshapes that only the import needs
    runtime: str  # the name of the format's own reference
    # Runs the file on that reference. It gives the named tensors as the file has them: its layout, and integers.
    # Inner tensors may be fed too, and only the operators in between run. Raises RunError.
    run: Callable[[Mapping[str, Array], Sequence[str]], dict[str, Array]]
    # The same model without the nodes that only mirror the file's operators, such as Transposes that cancel.
    for_writing: Callable[[], "Graph"] | None = None

    @cached_property
    def operator_of(self) -> dict[str, FileOperator]:
        """By the name of each of our nodes that computes one."""
        return {node: operator for operator in self.operators for node in operator.nodes}

    @cached_property
    def tensor_at(self) -> dict[str, FileTensor]:
        """By the name that our graph has for it."""
        return {one.ours: one for one in self.tensors.values()}

    def operator_called(self, name: str) -> FileOperator | None:
        """By the name of its result, or by its position as in #12."""
        return self._by_name.get(name)

    def nodes_called(self, name: str) -> Sequence[str]:
        """Ours that compute that operator. Any other name is taken for a node's own."""
        operator = self.operator_called(name)
        return operator.nodes if operator and operator.nodes else [name]

    @cached_property
    def _by_name(self) -> dict[str, FileOperator]:
        return {f"#{one.position}": one for one in self.operators} | {one.name: one for one in self.operators}
