"""A toolchain's own account of a build, in the vendor's names and before it meets the user's model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Literal, Self

from msgspec import Struct

from npufit.graph import Graph
from npufit.rules.schema import Conditions, Evidence, Kind, Placement
from npufit.toolchain.seam import Platform

# How a placement is known: the vendor's output says so of this node, or the node is the best fit for what it says.
Basis = Literal["stated", "likely"]
# What a partial log lacks: its end, rows that a table counts, lines marked as left out, or all but a few lines.
GapKind = Literal["end", "rows", "middle", "excerpt"]
_CLOSEST_LAST: tuple[Platform, ...] = ("compiler", "emulator", "board")


class Step(Struct, omit_defaults=True):
    """One epoch, layer or node of the vendor's schedule."""

    label: str
    placement: Placement
    op: str = ""
    name: str = ""  # the vendor's name for the node that it comes from
    reason: str = ""
    conversion: bool = False  # between integers and floats, on behalf of a neighbour
    in_float: bool = False
    milliseconds: float | None = None
    cycles: int | None = None
    tensors: list[str] = []  # the model's tensors that it computes, as the vendor spells them
    scales: list[float] = []  # of the tensors that it reads and writes
    nodes: list[str] = []  # the user's nodes, once they are known


class NpuLayer(Step):
    """A layer of the compiled network. The other steps say where a node of the model runs."""


class Message(Struct, omit_defaults=True):
    """An error or warning, with what it really means."""

    id: str
    text: str
    meaning: str
    evidence: Evidence
    source: str
    kind: Kind | None = None  # None: it does no harm
    advice: str = ""
    subjects: list[str] = []  # the nodes or tensors that it names
    ops: list[str] = []  # the operators known to cause it
    when: Conditions = {}  # and what must hold of them
    nodes: list[str] = []  # the user's nodes that it is likely about


class Accuracy(Struct, omit_defaults=True):
    """The vendor's comparison of one output with the reference."""

    output: str
    metrics: dict[str, float]
    constant: float | None = None  # the one value that the device gave everywhere


class Gap(Struct, frozen=True):
    kind: GapKind
    file: str = ""


class Account(Struct, kw_only=True):
    tool: str
    version: str = ""
    firmware: str = ""
    device: str = ""
    platform: Platform = "compiler"
    files: list[str] = []
    model: str = ""  # the name of the file that was built
    signatures: list[str] = []  # its MD5
    built: bool = False  # the compiler reached its end
    gap: Gap | None = None  # the log is partial, and so never a pass
    partitions: int | None = None
    counts: dict[str, int] = {}  # of nodes or epochs, by placement, as the vendor totals them
    milliseconds: float | None = None  # one inference
    steps: list[Step] = []
    messages: list[Message] = []
    accuracy: list[Accuracy] = []
    notes: list[str] = []

    @property
    def shows_crash(self) -> bool:
        return any(one.kind == "crash" and one.evidence != "inferred" for one in self.messages)

    def absorb(self, other: "Account") -> None:
        """Add what another file of the same build says. Where both speak, this one counts."""
        self.files += other.files
        self.notes += other.notes
        self.messages += [message for message in other.messages if message not in self.messages]
        for key in self.__struct_fields__:
            _fill(self, other, key)
        self.platform = max(self.platform, other.platform, key=_CLOSEST_LAST.index)


class Placed(Struct, frozen=True):
    placement: Placement
    basis: Basis = "stated"
    reason: str = ""


class Doubt(Struct):
    """Work off the NPU that the vendor's output does not tie to a node."""

    placement: Placement
    op: str
    count: int
    candidates: list[str] = []


class Located(Struct):
    """An account in the user's node names. A node that is left out is one of which it says nothing."""

    nodes: dict[str, Placed] = {}
    doubts: list[Doubt] = []
    groups: list[list[str]] | None = None  # the NPU subgraphs, where the vendor lists them


@dataclass
class Reading(ABC):
    """An account, with what its vendor's reader needs to find the user's nodes in it."""

    account: Account
    assumed_version: str = ""  # a release that fits the wording, for a log that states none

    def absorb(self, other: Self) -> None:
        self.account.absorb(other.account)
        for one in fields(self):
            _fill(self, other, one.name)

    @property
    @abstractmethod
    def is_complete(self) -> bool:
        """Whether it accounts for everything that is off the NPU."""

    @abstractmethod
    def locate(self, graph: Graph, predicted: Mapping[str, Placement]) -> Located:
        """Fills in each step's nodes. `predicted` only breaks ties, and what it settles is never more than likely.

        Raises InputError when the account is of another model.
        """


def _fill(own: object, other: object, key: str) -> None:
    """None is unknown, while 0 and an empty list can be answers."""
    value = getattr(other, key)
    if getattr(own, key) is None or (value and not getattr(own, key)):
        setattr(own, key, value)
