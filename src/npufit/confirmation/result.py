"""What `check --run` and `check --log` return: the result of `check`, with the toolchain's word put first."""

from msgspec import UNSET, Struct, field

from npufit.prediction.result import CheckResult, NodeResult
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

    @property
    def ok(self) -> bool:
        """A partial log is no pass. Nor is an output that was not compared, unless --fail-on spares wrong results."""
        is_weighed = self.fail_on is UNSET or not {"wrong-result", "unknown"}.isdisjoint(self.fail_on)
        is_unjudged = is_weighed and any(one.usable is None for one in self.outputs)
        return super().ok and not is_unjudged and not (self.toolchain.gap or self.toolchain.blames_setup)
