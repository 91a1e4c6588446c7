"""What is known of a reproducer: the JSON of `reduce`, and what its report.md is made from."""

from msgspec import Struct

from npufit.reduction.matching import ReducedKind
from npufit.reduction.secrets import ValueRole
from npufit.rules.schema import Precision

FORMAT = 1  # of the folder


class KeptNode(Struct):
    name: str
    op: str


class Original(Struct):
    """A tensor or an attribute in the bundle that still has the user's values."""

    name: str
    role: ValueRole
    shape: list[int]


class Setup(Struct, kw_only=True):
    """Where the fault was seen."""

    target: str | None = None
    device: str | None = None
    sdk: str | None = None
    firmware: str | None = None
    precision: Precision | None = None
    time_limit: float | None = None  # of one call, in seconds
    toolchain: str = ""
    version: str = ""
    platform: str = ""  # emulator, board, compiler, runner, check or person
    options: dict[str, str] = {}

    @property
    def bits(self) -> int:
        """The width that a vendor's tools are asked to compute in."""
        return {"float32": 32, "int16": 16}.get(self.precision or "", 8)


class Reproducer(Struct, kw_only=True):
    calls: int = 0
    operators_before: int = 0
    depends_on: list[str] = []
    flaky: bool = False
    times_shown: int = 1  # of the `times_tried` calls on this very model
    times_tried: int = 1
    complete: bool = True  # False when --max-calls ended the work early
    notes: list[str] = []
    fault: ReducedKind
    message: str
    setup: Setup
    operators: list[KeptNode]
    inputs: dict[str, list[int]]
    original_data: list[Original]
    original_names: list[str]  # of nodes and tensors
    custom_operators: list[str] = []  # their names, and those of their attributes, are original
    anonymized: bool
    files: list[str] = []
