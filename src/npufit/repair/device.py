"""Every call goes through here: it is counted, saved for resuming, and never made twice."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from npufit.device.piece import Piece
from npufit.device.session import control_model
from npufit.errors import InputError, ToolchainError
from npufit.files import atomic_write
from npufit.graph import Array, Graph
from npufit.numerics.data.arrays import read_npz, write_npz
from npufit.numerics.reference import Feeds
from npufit.repair.faults import Kind, kind_of
from npufit.toolchain.seam import Outcome, Toolchain

FORMAT = 1
_Keyed = tuple[str, Feeds | None]  # a sample, with the key of its answer
_OWN_FILE = re.compile(r"([0-9a-f]{64})\.(json|outputs\.npz|layers\.npz)")


class OutOfCallsError(Exception):
    """--max-calls is reached."""


class _Saved(msgspec.Struct):
    """An answer without its arrays, which lie beside it."""

    format: int
    version: str
    outcome: dict[str, object]


class Device(Toolchain):
    """Answers are kept in `folder` until the run ends, since the toolchain behind a command may then change unseen."""

    def __init__(
        self, toolchain: Toolchain, folder: Path, identity: str, limit: int, tell: Callable[[str], None]
    ) -> None:
        """`identity` is all that is known of the toolchain's setup. Answers under another are never used."""
        super().__init__(toolchain.time_limit)
        self.name, self.platform, self.version = toolchain.name, toolchain.platform, toolchain.version
        self.float_precision, self.dumps_layers = toolchain.float_precision, toolchain.dumps_layers
        self.limit, self.resumed, self.repeats, self.task = limit, 0, 0, ""
        self.runs = toolchain.platform != "compiler"
        self._toolchain, self._folder, self._identity, self._tell = toolchain, folder, identity, tell
        self._answers: dict[str, Outcome] = {}
        self.passes = 0  # calls that ended well
        self._latest_failures: list[str] = []  # the keys of the calls since the last of those
        self._passed: list[Graph] = []
        self._passed_kinds: set[Kind] = set()

    @property
    def left(self) -> int:
        return self.limit - self.calls

    @property
    def has_just_failed(self) -> bool:
        return bool(self._latest_failures)

    @property
    def passed_kinds(self) -> set[Kind]:
        """Those that were part of a call that did not crash."""
        while self._passed:
            self._passed_kinds.update(map(kind_of, self._passed.pop().ops()))
        return self._passed_kinds

    def ask(self, graph: Graph, feeds: Mapping[str, Array], task: str, *, dump_layers: bool = False) -> Outcome:
        self.task = task
        return self(graph, feeds, dump_layers=dump_layers)

    def __call__(self, graph: Graph, feeds: Mapping[str, Array] | None, *, dump_layers: bool = False) -> Outcome:
        return next(self._outcomes(graph, [feeds], dump_layers))

    def run_samples(
        self, graph: Graph, samples: Sequence[Mapping[str, Array]], *, dump_layers: bool = False
    ) -> Iterator[Outcome]:
        """Takes one call of the limit. `repeats` counts what it costs a toolchain that builds for each sample."""
        return self._outcomes(graph, samples, dump_layers)

    def _outcomes(
        self, graph: Graph, samples: Sequence[Mapping[str, Array] | None], dump_layers: bool
    ) -> Iterator[Outcome]:
        given = [
            {name: one[name] for name in graph.inputs} if one is not None and self.runs else None for one in samples
        ]
        keys = [hashlib.sha256((self._identity + Piece(graph, one or {}).digest).encode()).hexdigest() for one in given]
        if unknown := {key: feeds for key, feeds in self._before_failure(zip(keys, given)) if key not in self._answers}:
            self._ask(graph, unknown, dump_layers)
        for key, _ in self._before_failure(zip(keys, given)):
            yield self._with_arrays(key, self._answers[key])

    def _before_failure(self, keyed: Iterable[_Keyed]) -> Iterator[_Keyed]:
        """Up to and with the first that is known to fail."""
        for key, feeds in keyed:
            yield key, feeds
            if key in self._answers and self._answers[key].status != "ok":
                return

    def _ask(self, graph: Graph, unknown: Mapping[str, Feeds | None], dump_layers: bool) -> None:
        if self.left <= 0:
            raise OutOfCallsError
        self.calls += 1
        for key in unknown:
            if outcome := self._saved(key):
                self._remember(graph, key, outcome)
        missing = {key: feeds for key, feeds in self._before_failure(unknown.items()) if key not in self._answers}
        if not missing:
            self.resumed += 1
            self._tell(f"Call {self.calls}: {self.task} (answered before the interruption; --restart asks again)")
            return
        self._tell(f"Call {self.calls}: {self.task}")
        toolchain, samples, before = self._toolchain, list(missing.values()), self._toolchain.calls
        if samples[0] is not None:
            outcomes = toolchain.run_samples(graph, [one or {} for one in samples], dump_layers=dump_layers)
        else:
            outcomes = iter([toolchain(graph, None)])
        for key, outcome in zip(missing, outcomes):
            self.version = toolchain.version
            self._save(key, outcome)
            self._remember(graph, key, outcome)
        self.repeats += toolchain.calls - before - 1

    def _remember(self, graph: Graph, key: str, outcome: Outcome) -> None:
        self._answers[key] = replace(outcome, outputs={}, layers=None)
        if outcome.status == "ok":
            self._passed.append(graph)
            self.passes, self._latest_failures = self.passes + 1, []
        else:
            self._latest_failures.append(key)

    def prove_alive(self, avoided: Collection[str], opset: int) -> None:
        """Raises ToolchainError if a plain operator fails too, and then keeps none of the failures before it."""
        control = control_model(avoided, opset)
        op = control.graph.nodes[0].op
        feeds = {name: array * (1 + self.passes) for name, array in control.feeds.items()}  # or it is not asked again
        outcome = self.ask(control.graph, feeds, f"a lone {op}, as a control")
        if outcome.status == "ok":
            return
        self.forget(self._latest_failures)
        if self.passes:
            raise ToolchainError(
                f"The toolchain has stopped working: {outcome.message}. Mend it; the same command resumes."
            )
        raise ToolchainError(f"The toolchain also fails on a model of one {op}: {outcome.message}. Try it by hand.")

    def _call(self, graph: Graph, feeds: Mapping[str, Array] | None, scratch: Path, dump_layers: bool) -> Outcome:
        return self(graph, feeds, dump_layers=dump_layers)

    def forget(self, keys: Collection[str] | None = None) -> None:
        """Delete those saved answers, or all, and nothing else that may be in their folder."""
        for path in self._folder.iterdir() if self._folder.is_dir() else ():
            if (found := _OWN_FILE.fullmatch(path.name)) and (keys is None or found[1] in keys):
                path.unlink()
        with suppress(OSError):
            self._folder.rmdir()

    def _save(self, key: str, outcome: Outcome) -> None:
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            write_npz(self._folder / f"{key}.outputs.npz", outcome.outputs)
            write_npz(self._folder / f"{key}.layers.npz", outcome.layers or {})
        except OSError as error:
            raise InputError(
                f"Cannot write into {self._folder}: {error.strerror}. Free some space or choose another output path."
            ) from error
        words = ("status", "message", "signal", "placement", "partitions", "reasons", "log")
        saved = _Saved(FORMAT, self.version, {name: getattr(outcome, name) for name in words})
        with atomic_write(self._folder / f"{key}.json") as stream:  # the last to be written, so it vouches for all
            stream.write(msgspec.json.encode(saved))

    def _saved(self, key: str) -> Outcome | None:
        """None also for an answer that is damaged or of another format: asking again is always right."""
        with suppress(OSError, msgspec.DecodeError, TypeError, InputError):
            saved = msgspec.json.decode((self._folder / f"{key}.json").read_bytes(), type=_Saved)
            if saved.format == FORMAT:
                self.version = self.version or saved.version
                return self._with_arrays(key, Outcome(**saved.outcome))  # type: ignore[arg-type]
        return None

    def _with_arrays(self, key: str, outcome: Outcome) -> Outcome:
        outputs, layers = (read_npz(self._folder / f"{key}.{part}.npz") for part in ("outputs", "layers"))
        return replace(outcome, outputs=outputs, layers=layers or None)
