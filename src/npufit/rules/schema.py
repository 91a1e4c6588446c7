"""The shape of rule files and profiles. docs/rules.md explains how to write them."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from msgspec import Struct, ValidationError, field, structs

from npufit.errors import InputError
from npufit.rules.performance import Performance, TimedRun, overlaid
from npufit.rules.versions import Version, compare, parse_version

Placement = Literal["npu", "gpu", "hybrid", "cpu", "folded", "unknown"]
Kind = Literal["wrong-result", "crash", "fallback", "accuracy", "slow"]  # worst first
SetupCause = Literal["install", "versions", "device", "path", "usage", "memory"]  # of a fault outside the model
Evidence = Literal["measured", "reported", "documented", "inferred"]
Precision = Literal["float32", "float16", "int16", "int8"]
# Where a finding comes from: a rule that was typed, a rule that npufit learned from a toolchain, a known message in
# the vendor's log, or what the toolchain was seen to do. It is no key of a file, so each has a subclass.
FindingOrigin = Literal["rule", "learned", "message", "toolchain"]
Scalar = bool | int | float | str

FAILING_KINDS = frozenset({"wrong-result", "crash", "fallback"})
PROFILE_FORMAT = 1
MAX_PARAMETER = 65536


class RuleData(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    pass


class Limit(RuleData, frozen=True):
    """A test other than equality. On a list of numbers, the numeric tests must hold for every element."""

    min: float | None = None
    max: float | None = None
    multiple_of: int | None = None
    excluded: Scalar | list[Scalar] | None = field(default=None, name="not")
    present: bool | None = None  # whether the operand, neighbour or attribute exists at all


Test = Scalar | list[Scalar] | Limit
Conditions = dict[str, Test]  # feature name to test; all must hold


class VersionRange(RuleData, frozen=True):
    """A range of versions. `since` and `until` are inclusive."""

    since: str | None = None
    until: str | None = None
    before: str | None = None

    def __post_init__(self) -> None:
        for key in self.__struct_fields__:
            try:
                parse_version(getattr(self, key) or "0")
            except InputError as error:
                raise ValueError(f"`{key}`: {error}") from error

    def holds(self, version: Version) -> bool:
        return (
            (self.since is None or compare(version, parse_version(self.since)) >= 0)
            and (self.until is None or compare(version, parse_version(self.until)) <= 0)
            and (self.before is None or compare(version, parse_version(self.before)) < 0)
        )


class PatternStep(RuleData, frozen=True):
    """One operator of a pattern. The last step is the pattern's result."""

    name: str
    ops: list[str]
    # For each data operand: an earlier step, "_" for anything, or a label that must be the same tensor wherever it
    # appears. The operands of commutative operators match in either order.
    inputs: list[str] = []
    when: Conditions = {}
    shared: bool = False  # whether operators outside the pattern may read its result


class RewriteParameters(RuleData, frozen=True):
    """The limits that a rule can pass to rewrites. The defaults are no chip's: they give small, plain operators."""

    max_parts: int = 16  # inputs of a Concat and outputs of a Split, in what any rewrite builds
    max_conv_channels: int = 64  # input channels of each Conv of conv-split-input-channels
    max_product_depth: int = 64  # summed length of each Gemm of matmul-split-depth
    channel_multiple: int = 8  # what conv-add-zero-channels and matmul-pad-depth fill the summed axis up to
    max_resize_ratio: int = MAX_PARAMETER  # of each Resize of broadcast-by-resize and expand-to-resize


class Rule(RuleData, frozen=True):
    origin: ClassVar[FindingOrigin] = "rule"

    id: str
    evidence: Evidence
    source: str
    message: str = ""  # {feature} stands for that feature's value
    advice: str = ""  # a way out that npufit cannot work out itself, such as a compiler option
    rewrites: list[str] = []  # the rewrites known to cure it
    parameters: dict[str, Scalar] = {}  # the limits that they must keep to, named as in RewriteParameters

    # What it is about. "constant" rules see the nodes that compute constants, which are otherwise folded.
    # "partition" rules are never matched: the partitioner names them when it sends a group to the CPU.
    # Nor are "estimate" rules, which speak when the estimate of memory calls for them.
    scope: Literal["op", "constant", "model", "partition", "estimate"] = "op"
    ops: list[str] = []  # empty means every operator
    pattern: list[PatternStep] = []
    consecutive: bool = False  # the pattern's nodes must follow one another in the file
    when: Conditions = {}
    unless: list[Conditions] = []  # silent if any of these holds, which is how an allow-list is written
    otherwise: bool = False  # speaks only when no other rule places the operator

    # Where it holds. Empty means everywhere in its family.
    devices: list[str] = []
    formats: list[str] = []  # of the model's file, as in the feature model.format
    sdk: VersionRange | None = None
    established: list[VersionRange] = []  # the part of `sdk` that the evidence covers; elsewhere it is inferred
    firmware: VersionRange | None = None
    precisions: list[Precision] = []
    seen_on: Literal["board", "emulator", "compiler"] | None = None

    # What follows. A pattern with a placement is a fusion: it replaces its members' own placement rules.
    placement: Placement | None = None
    kind: Kind | None = None
    overrides: list[str] = []  # rules that fall silent when this one speaks
    only_on_npu: bool = False  # silent when another rule sends the operator to the CPU or folds it
    integer_kernel: bool = False  # on the CPU it reads integer values, so its Q and DQ nodes cost nothing
    leaves_wrappers: bool = False  # the toolchain does not see its Q and DQ nodes as part of it
    units: dict[str, int] = {}  # hardware units that it occupies

    def __post_init__(self) -> None:
        if self.kind == "fallback" and self.placement not in (None, "cpu"):
            raise ValueError("only the placement 'cpu' draws a fallback")
        if self.placement == "cpu" and self.kind is None:
            raise ValueError("the placement 'cpu' needs kind = 'fallback'")
        if self.kind == "fallback" and self.placement is None:
            raise ValueError("kind = 'fallback' needs placement = 'cpu'")
        if self.kind and not self.message:
            raise ValueError("a rule with a kind needs a message")
        if self.pattern and self.ops:
            raise ValueError("give either ops or a pattern")
        for name, value in self.parameters.items():
            if name not in (known := RewriteParameters.__struct_fields__):
                raise ValueError(f"no rewrite has the parameter `{name}`; there are {', '.join(known)}")
            if not isinstance(value, int) or not 2 <= value <= MAX_PARAMETER:
                raise ValueError(f"the parameter `{name}` must be a whole number from 2 to {MAX_PARAMETER}")
        read = {label for step in self.pattern for label in step.inputs}
        names = [step.name for step in self.pattern]
        for index, step in enumerate(self.pattern):
            if (step.name not in read and index < len(names) - 1) or set(step.inputs) & set(names[index:]):
                raise ValueError(f"pattern step {step.name!r} must read only earlier steps and feed a later one")

    @property
    def fails(self) -> bool:
        """Whether it makes a check fail. A suspicion does not."""
        return self.kind in FAILING_KINDS and self.evidence != "inferred"


class GeneratedRule(Rule, frozen=True):
    """A rule of a profile that `probe` or `fix --learn` wrote."""

    origin = "learned"


class ProbedRule(GeneratedRule, frozen=True):
    """One of those that `probe` wrote."""


def seen_on(platform: str) -> Literal["board", "emulator", "compiler"] | None:
    """Where a rule was seen that is learned from a toolchain on `platform`. A simulator counts as an emulator."""
    if platform in ("emulator", "simulator"):
        return "emulator"
    return "board" if platform == "board" else "compiler" if platform == "compiler" else None


class Device(RuleData, frozen=True):
    name: str
    title: str
    aliases: list[str] = []
    sdk: VersionRange | None = None  # the releases that exist for it
    skipped_sdks: list[str] = []
    float_precision: Precision | None = None  # in the place of its family's
    units: dict[str, int] = {}
    like: str = ""  # another chip, all of whose built-in rules hold for it too, and which stands for it in `-t all`
    options: dict[str, str] = {}  # that name it to the toolchain


class Release(RuleData, frozen=True):
    version: str
    tools: list[str] = []  # exact builds; the first is what the bare version means
    previews: list[str] = []  # earlier builds that rules single out; any other early build counts as the first
    firmware: list[str] = []  # the default, then the later ones that it can use
    note: str = ""  # shown with every result, for example that a neighbour's rules stand in
    newest_opset: int | None = None
    newest_ir: int | None = None
    onnxruntime: str = ""  # the release of ONNX Runtime that its tools are built on
    updates: list[Release] = []  # from the build named as its `version`, each replaces the three entries above

    def at(self, tools: str) -> Release:
        """The release with the runtime of one of its builds."""
        for one in reversed(self.updates):
            if compare(parse_version(tools), parse_version(one.version)) >= 0:
                runtime = {key: getattr(one, key) for key in ("newest_opset", "newest_ir", "onnxruntime")}
                return structs.replace(self, **runtime)
        return self


class Partitioning(RuleData, frozen=True):
    method: Literal["dependency", "consecutive"] = "dependency"
    sdk: VersionRange | None = None
    formats: list[str] = []  # empty for all
    order: Literal["file", "breadth-first"] = "file"
    max_partitions: int | None = None
    keep: Literal["first", "largest"] = "first"
    over_limit_rule: str = ""
    max_nodes: int | None = None
    max_quantized_nodes: int | None = None
    needs_more_than: list[str] = []  # a group made only of these operators goes to the CPU
    trivial_rule: str = ""
    outer_tensor_rule: str = ""  # an If whose branches read a tensor that the CPU computes goes to the CPU too
    merges_duplicates: bool = False  # of several nodes that compute the same, only one reaches the partitioner
    offloads_conversions: bool = False  # Q and DQ nodes without a quantised operator run on the NPU by themselves


class Scheme(RuleData, frozen=True):
    """The quantisation that the chip is built for."""

    activations: Literal["int8", "uint8"] = "int8"
    weights: Literal["int8", "uint8"] = "int8"
    symmetric_activations: bool = False
    per_channel: bool = True
    signed_wide_operand: list[str] = []  # at 16 bits, these take their second operand as symmetric int16
    options: dict[str, Scalar] = {}  # with which the toolchain quantises a float model like this
    devices: list[str] = []


class MixedWidths(RuleData, frozen=True):
    """How the toolchain is told to compute some layers of an 8-bit model in 16 bits."""

    # Q and DQ nodes of both widths with conversions between them, or a float model and a list of its tensors.
    form: Literal["conversions", "list"]
    sdk: VersionRange | None = None
    option: str = ""  # that takes the list, with commas between the names
    changed_by: list[str] = []  # with a list, the operators whose result can have another width than their operands
    refused_with: list[str] = []  # a model with one of these operators cannot mix widths


class QuantizedModels(RuleData, frozen=True):
    """What the toolchain asks of a model that is quantised already."""

    note: str = ""  # shown with every result on such a model, for example the option that it needs
    sdk: VersionRange | None = None  # the releases that the note is for
    notes_by_format: dict[str, str] = {}  # in the place of `note`, for a file that is not ONNX and in any release
    instead_of_int16: str = ""  # what to do, when the toolchain imports no 16-bit integers


class CutOption(RuleData, frozen=True):
    """An option of the vendor's tools that leaves a model's tail to the CPU."""

    purpose: str
    template: str  # {names} stands for the comma-separated list, quoted
    lists: Literal["tail_nodes", "head_outputs", "head_output_positions"]  # the last as the file numbers its tensors
    quoting: Literal["shell", "python"]
    cannot_hold: str = ","  # characters that the tool splits or strips
    caveat: str = ""
    sdk: VersionRange | None = None
    formats: list[str] = []  # empty for all


class Family(RuleData, frozen=True):
    title: str  # of the vendor's toolchain
    float_precision: Precision  # what a float model is computed in by default
    rule_prefix: str = ""  # for the ids of the rules that hold on any chip; by default the name of its folder
    borrows: list[str] = []  # rule files of the vendor's other families, as FAMILY/FILE; their ids take this prefix
    caveat: str = ""  # what the rules have and have not been checked against
    formats: tuple[str, ...] = ("onnx",)  # that the toolchain reads. Of any other, its rules say nothing
    caveats_by_format: dict[str, str] = {}  # in the place of `caveat`, for a file that is not ONNX
    finer_precision: str = ""  # how to spare some layers 8 bits; {tensors} stands for their outputs
    device: list[Device] = []
    release: list[Release] = []  # oldest first
    partitioning: list[Partitioning] = []
    scheme: list[Scheme] = []
    mixed_widths: list[MixedWidths] = []
    quantized_models: QuantizedModels = QuantizedModels()
    cut_option: list[CutOption] = []
    boundary_codes: list[str] | None = None  # the integer types that may cross a cut; None for all


class PerformanceTable(RuleData, frozen=True):
    """Constants for time and memory, and where they hold. Empty means everywhere in the family."""

    set: dict[str, Any]  # keys of `Performance`
    devices: list[str] = []
    sdk: VersionRange | None = None

    def __post_init__(self) -> None:
        try:
            overlaid(Performance(), self.set)
        except ValidationError as error:
            raise ValueError(str(error).replace("`$", "`set")) from error


class PerformanceFile(RuleData, frozen=True):
    borrows: str = ""  # another of the vendor's families, whose tables come first
    performance: list[PerformanceTable] = []


class RuleFile(RuleData, frozen=True):
    rule: list[Rule] = []


class Unfinished(RuleData, frozen=True):
    """What a probe that was cut short has left to do."""

    cases_left: int  # of its first round. After those it tests its rules
    not_reached: list[str] = []  # the operators of which it has run no case
    partly_reached: list[str] = []


class Profile(RuleData, frozen=True):
    """Rules that a user keeps. They outrank the built-in ones."""

    format: int = PROFILE_FORMAT
    toolchain: str = ""  # name and version of what was measured
    target: str = ""
    unfinished: Unfinished | None = None
    disable: list[str] = []  # built-in rules to switch off, by id or with * as a wildcard
    performance: list[PerformanceTable] = []  # what differs on the user's board
    timing: list[TimedRun] = []
    rule: list[Rule] = []

    def __post_init__(self) -> None:
        """Tells the learned rules from the typed ones. In the file, the source of a learned rule names the command."""
        structs.force_setattr(self, "rule", list(map(_by_author, self.rule)))


def _by_author(rule: Rule) -> Rule:
    kind = ProbedRule if rule.source.startswith("npufit probe ") else GeneratedRule
    return kind(**structs.asdict(rule)) if rule.source.startswith("npufit ") else rule
