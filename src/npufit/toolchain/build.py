"""What a toolchain reports of a build, in the vendor's names, and what every reader of its logs needs."""

import re
from collections import deque
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from typing import Literal, NamedTuple, Self, TypeVar

from msgspec import Struct

from npufit.errors import InputError
from npufit.graph import Graph, Node
from npufit.rules.schema import Conditions, Evidence, Kind, Placement, SetupCause
from npufit.toolchain.interface import Outcome, Platform
from npufit.toolchain.text import log_pattern

# How a placement is known: the vendor's output says so of this node, or the node is the best fit for what it says.
Basis = Literal["stated", "likely"]
# What a partial log lacks: its end, rows that a table counts, lines marked as left out, or all but a few lines.
GapKind = Literal["end", "rows", "middle", "excerpt"]
_CLOSEST_LAST: tuple[Platform, ...] = ("compiler", "simulator", "emulator", "board")
# A line that stands for others. Progress is shown with longer rows of dots.
_DOTS, _MARKS = r"(?:\.\.\.\.?|\. \. \.|\u2026|\u22ee)", r"[][()<>|.\u2026 -]{1,8}"
_ELISION = log_pattern(
    rf"(?m)^(?:[][()<>| ]{{0,3}}{_DOTS}[][()<>| ]{{0,3}}"
    rf"|{_MARKS}[\w, ]{{0,30}}\b(?:snip(?:ped)?|truncated|omitted|left out)\b[\w, ]{{0,30}}{_MARKS})$"
)
T = TypeVar("T")


class BuildStep(Struct, omit_defaults=True):
    """One epoch, layer or node of the vendor's schedule."""

    label: str
    placement: Placement
    op: str = ""
    name: str = ""  # the vendor's name for the node that it comes from
    reason: str = ""
    conversion: bool = False  # between integers and floats, on behalf of a neighbour
    inserted: bool = False  # the compiler's own change of shape, which is no fallback of any node
    in_float: bool = False
    milliseconds: float | None = None
    estimated: bool = False  # its time or cycles are the compiler's own estimate
    cycles: int | None = None
    tensors: list[str] = []  # the model's tensors that it computes, as the vendor spells them
    scales: list[float] = []  # of the tensors that it reads and writes
    nodes: list[str] = []  # the user's nodes, once they are known


class NpuLayer(BuildStep):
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
    setup: SetupCause | None = None  # the fault is not the model's

    @property
    def is_crash(self) -> bool:
        """Of a fault of the setup only the cause can be inferred. That the tool failed is certain."""
        return self.kind == "crash" and (self.evidence != "inferred" or self.setup is not None)


class Accuracy(Struct, omit_defaults=True):
    """The vendor's comparison of one output with the reference."""

    output: str
    metrics: dict[str, float]
    constant: float | None = None  # the one value that the device gave everywhere


class CompilerEstimate(Struct, frozen=True):
    """What the compiler expects of its own build. None of it is measured."""

    cycles: int | None = None
    activation_bytes: int | None = None
    weight_bytes: int | None = None


class Gap(Struct, frozen=True):
    kind: GapKind
    file: str = ""


class BuildReport(Struct, kw_only=True):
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
    estimate: CompilerEstimate | None = None
    steps: list[BuildStep] = []
    messages: list[Message] = []
    accuracy: list[Accuracy] = []
    notes: list[str] = []

    @property
    def shows_crash(self) -> bool:
        return any(one.is_crash for one in self.messages)

    @property
    def blames_setup(self) -> bool:
        return any(one.setup for one in self.messages)

    def absorb(self, other: "BuildReport") -> None:
        """Add what another file of the same build says. Where both speak, this one counts."""
        self.files += other.files
        self.notes += other.notes
        self.messages += [message for message in other.messages if message not in self.messages]
        # Beside a board's file, a host's time must not pass for the board's.
        on_board = [one.milliseconds for one in (self, other) if one.platform == "board"]
        for key in self.__struct_fields__:
            _fill(self, other, key)
        if on_board:
            self.milliseconds = next(filter(None, on_board), None)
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
    """A report in the user's node names. A node that is left out is one of which it says nothing."""

    nodes: dict[str, Placed] = {}
    doubts: list[Doubt] = []
    groups: list[list[str]] | None = None  # the NPU subgraphs, where the vendor lists them


@dataclass
class Reading:
    """A report, and how to find the user's nodes in it. A vendor whose logs do not name them extends it."""

    build: BuildReport
    assumed_version: str = ""  # a release that fits the wording, for a log that states none

    def absorb(self, other: Self) -> None:
        self.build.absorb(other.build)
        for one in fields(self):
            _fill(self, other, one.name)

    @property
    def is_complete(self) -> bool:
        """Whether it accounts for everything that is off the NPU."""
        return self.build.built

    def locate(self, graph: Graph, predicted: Mapping[str, Placement]) -> Located:
        """Fills in each step's nodes. `predicted` only breaks ties, and what it settles is never more than likely.

        Raises InputError when the report is of another model.
        """
        located = Located()
        for step in self.build.steps:
            if node := node_called(graph, step.name):
                step.nodes = [node.name]
                if step.placement != "npu" or node.name not in located.nodes:  # any part off the NPU counts
                    located.nodes[node.name] = Placed(step.placement, reason=step.reason)
            elif step.placement != "npu":
                located.doubts.append(Doubt(step.placement, step.op, 1))
        if self.build.steps and not located.nodes:
            raise other_model("none of its nodes is in this one")
        return located


@dataclass(frozen=True)
class ReadOutcome(Outcome):
    """An outcome with all that the vendor's files say, such as timings and how sure each placement is."""

    reading: Reading | None = None

    @classmethod
    def of(cls, graph: Graph, outcome: Outcome, reading: Reading | None) -> Outcome:
        if reading is None:
            return outcome
        located = deepcopy(reading).locate(graph.as_in_file(), {})
        placement: dict[str, Placement] = {name: "unknown" for one in located.doubts for name in one.candidates}
        placement |= {name: placed.placement for name, placed in located.nodes.items()}
        reasons = {name: placed.reason for name, placed in located.nodes.items() if placed.reason}
        whole = cls(**vars(outcome), reading=reading)
        return replace(whole, placement=placement or None, partitions=reading.build.partitions, reasons=reasons)


def _fill(own: object, other: object, key: str) -> None:
    """None is unknown, while 0 and an empty list can be answers."""
    value = getattr(other, key)
    if getattr(own, key) is None or (value and not getattr(own, key)):
        setattr(own, key, value)


class UnusableLogError(InputError):
    """`cause` stands apart, since the advice does not hold for the logs of a build that we started."""

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(f"{cause}. {advice}")
        self.cause = cause


class Stage(NamedTuple):
    """Once a tool has printed `opening`, it prints `closing` too, unless it fails."""

    opening: str
    closing: str

    def is_open(self, text: str) -> bool:
        last = deque(re.finditer(self.opening, text, re.IGNORECASE), maxlen=1)
        return bool(last) and not log_pattern(self.closing).search(text, last[0].end())


def mark_gap(build: BuildReport, text: str, stages: Iterable[Stage], *, lacks_rows: bool, stops: bool = False) -> None:
    """Set `build.gap` for one file's tidy text. `stops`: its reader can tell that it ends early."""
    kind: GapKind | None = None
    if (stops or any(stage.is_open(text) for stage in stages)) and not build.shows_crash:
        kind = "end"
    elif lacks_rows:
        kind = "rows"
    elif _ELISION.search(text):
        kind = "middle"
    build.gap = Gap(kind, build.files[0]) if kind else None


def require_substance(build: BuildReport, *, has_substance: bool) -> None:
    """Files that each look whole can still leave out what a build, a run or a failure would show."""
    if not (has_substance or build.gap or build.shows_crash or build.blames_setup):
        build.gap = Gap("excerpt", build.files[0] if len(build.files) == 1 else "")


def node_called(graph: Graph, name: str) -> Node | None:
    """An unnamed node goes by its first output."""
    return graph.node(name) or graph.producers.get(name)


def first_of_length(length: int, *choices: list[T]) -> list[T] | None:
    """Where a vendor only counts its nodes, a group of exactly that many is taken for them. The surest comes first."""
    return next((choice for choice in choices if len(choice) == length), None)


def other_model(cause: str) -> InputError:
    return InputError(f"The log is of another model: {cause}. Give the model that was built, or leave out MODEL.")


def require_format(model: str, graph: Graph) -> None:
    """`model` is the name of the file that a log is of, if it says that."""
    if model and not model.lower().endswith(f".{graph.format}"):
        own = f"a {graph.shown_file.title}" if graph.shown_file else "an ONNX"
        raise InputError(f"The log is of {model}, not of {own} model. Give that file, or leave out MODEL.")


def different_builds(*files: str) -> InputError:
    return UnusableLogError(f"These are of different builds: {', '.join(files)}", "Give --log the files of one.")
