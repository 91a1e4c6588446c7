"""What `check --run` and `check --log` return: the result of `check`, with the toolchain's word put first."""

from collections.abc import Mapping, Sequence

from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import asdict

from npufit.prediction.result import CheckResult, NodeResult, renamed
from npufit.prediction.verdict import placement_of_parts
from npufit.rules.schema import Placement
from npufit.toolchain.build import Basis, BuildReport


class ConfirmedNode(NodeResult, kw_only=True):
    """`placement` is the toolchain's where it says one, and otherwise the prediction."""

    predicted: Placement
    confirmed: Placement | None
    basis: Basis | None
    reason: str = ""  # in the vendor's words
    steps: list[str] = field(default_factory=list)  # its epochs or layers
    milliseconds: float | None = None  # with the conversions around it
    cycles: int | None = None

    @classmethod
    def joined(cls, parts: Sequence[NodeResult]) -> "ConfirmedNode":
        every = [one for one in parts if isinstance(one, ConfirmedNode)]
        own = [one for one in every if not one.wrapper] or every
        confirmed = placement_of_parts(stated) if (stated := [one.confirmed for one in own if one.confirmed]) else None
        first = next((one for one in own if one.confirmed == confirmed), None)
        times = [one.milliseconds for one in every if one.milliseconds is not None]
        return cls(
            **asdict(NodeResult.joined(parts)),
            predicted=placement_of_parts(one.predicted for one in own),
            confirmed=confirmed,
            basis=first.basis if first else None,
            reason=first.reason if first else "",
            steps=list(dict.fromkeys(step for one in every for step in one.steps)),
            milliseconds=round(sum(times), 6) if times else None,
            cycles=sum(one.cycles or 0 for one in every) or None,
        )


class Disagreement(Struct):
    node: str | None  # None: about the model as a whole
    message: str
    rules: list[str] = []  # those that the toolchain refutes
    nodes: list[str] = []  # every node with this cause; `node` is the first


class Predicted(Struct):
    whole: bool | None
    right: bool | None
    partitions: int


class OutputCheck(Struct):
    name: str
    error: float  # the norm of the difference from ONNX Runtime, over that of its result, at its worst
    within_noise: bool
    usable: bool | None = True  # None: it was not compared
    remark: str = ""  # completes "The output ...", unless it is close to the reference in every part


class ConfirmedResult(CheckResult, kw_only=True):
    predicted: Predicted
    toolchain: BuildReport
    disagreements: list[Disagreement]
    outputs: list[OutputCheck] = field(default_factory=list)  # empty unless the toolchain ran the model
    samples: int = 0  # how many it ran
    reference: str | UnsetType = UNSET  # what the outputs were compared with, if that is not ONNX Runtime

    def rename(self, names: Mapping[str, str]) -> None:
        super().rename(names)
        for one in self.disagreements:
            one.node, one.nodes = one.node and names.get(one.node, one.node), renamed(one.nodes, names)
        for step in self.toolchain.steps:
            step.nodes = renamed(step.nodes, names)
        for message in self.toolchain.messages:
            message.nodes = renamed(message.nodes, names)

    @property
    def ok(self) -> bool:
        """A partial log is no pass. Nor is an output that was not compared, unless --fail-on spares wrong results."""
        is_weighed = self.fail_on is UNSET or not {"wrong-result", "unknown"}.isdisjoint(self.fail_on)
        is_unjudged = is_weighed and any(one.usable is None for one in self.outputs)
        return super().ok and not is_unjudged and not (self.toolchain.gap or self.toolchain.blames_setup)
