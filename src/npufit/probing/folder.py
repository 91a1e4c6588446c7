"""The suite as files, for a board that no command can reach: export it, run it by any means, import the outputs."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from msgspec import Struct

from npufit.errors import InputError, ToolchainError, first_line
from npufit.files import output_folder, read_text, require_writable, write_text
from npufit.graph import cut, load, save
from npufit.numerics.data.arrays import read_npz, write_npz
from npufit.probing.case import Case, next_pack, packed, prefix_for
from npufit.probing.measuring import Progress
from npufit.probing.model_cases import on_worst_samples
from npufit.probing.result import ExportResult, Measurement, ProbeResult
from npufit.probing.summary import Survey, conclude
from npufit.probing.verdicts import allow_for_loud_noise, classify, failed, settle_precision
from npufit.probing.workflow import Options, first_cases
from npufit.rules.target import Target
from npufit.toolchain.journal import FORMAT, Versioned, read_versioned, write_versioned
from npufit.toolchain.runner import match_outputs, read_placement
from npufit.toolchain.seam import Outcome

MANIFEST = "suite.json"
_PARTS_OF_A_FAILURE = 8
_README = """Each numbered folder holds model.onnx and inputs.npz. Run each, and save beside them:

  outputs.npz      the outputs, by name or else in the model's order
  placement.json   optional: node name to "npu" or "cpu"
  failed.txt       instead of these, if the build or the run fails or hangs; it may hold the error message

Then: npufit probe --import THIS_FOLDER -o profile.toml

That splits each folder that failed into smaller new ones. Run those, and import again.
"""


class _Entry(Struct):
    name: str
    has_rare_data: bool = False
    repeats: str = ""


class _Pack(Struct):
    cases: list[_Entry]
    is_split: bool = False


class _Manifest(Versioned):
    is_thorough: bool
    packs: list[_Pack]


def export_suite(folder: Path, target: Target, options: Options, progress: Progress) -> ExportResult:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Choose another.")
    cases, _, notes = first_cases(target, options, progress)
    manifest, pending = _Manifest(FORMAT, options.is_thorough, []), cases
    with output_folder(folder), _emptied_on_failure(folder):
        while pack := next_pack(pending, options.pack_size):
            progress("Writing", len(cases) - len(pending), len(cases))
            _add_pack(folder, manifest, pack)
            pending = [case for case in pending if case not in pack]
        write_text(folder / "README.txt", _README)
        write_versioned(folder / MANIFEST, manifest)
    return ExportResult(str(folder), len(cases), [_name(index) for index in range(len(manifest.packs))], notes)


def import_suite(
    folder: Path, target: Target, output: Path | None, options: Options, progress: Progress
) -> ProbeResult:
    manifest = read_versioned(folder / MANIFEST, _Manifest, "Give a folder that --export wrote.")
    cases: list[Case] = []
    measured: dict[str, Measurement] = {}
    failures: list[tuple[_Pack, list[Case]]] = []
    pending = []
    for index, pack in enumerate(manifest.packs):
        progress("Importing", index, len(manifest.packs))
        place = folder / _name(index)
        if pack.is_split:
            continue
        if not (place / "outputs.npz").exists() and not (place / "failed.txt").exists():
            pending.append(place.name)
            continue
        some, outcome = _read_pack(place, pack)
        if outcome.status != "ok" and len(some) > 1:
            failures.append((pack, some))
            continue
        cases += some
        for case in some:
            is_ok = outcome.status == "ok"
            measured[case.name] = (
                classify(case, outcome, target.precision, target.usual_precision) if is_ok else failed(outcome)
            )
    if not cases and not failures:
        raise InputError(f"No folder in {folder} has an outputs.npz or a failed.txt yet. Its README.txt says how.")
    if failures:
        require_writable(folder)
    for pack, some in failures:
        pack.is_split = True
        pending += [_add_pack(folder, manifest, part) for part in _parts(some)]
    if failures:
        write_versioned(folder / MANIFEST, manifest)
    settle_precision(cases, measured)
    cases = on_worst_samples(cases, measured)
    allow_for_loud_noise(cases, measured)
    is_thorough = manifest.is_thorough and not pending
    survey = Survey(cases, measured, options.label or "an exported suite", options.platform or "runner", is_thorough)
    result = conclude(survey, target, output if cases else None)
    result.pending = pending
    return result


@contextmanager
def _emptied_on_failure(folder: Path) -> Iterator[None]:
    """Half a suite cannot be imported, and would stand in the way of the next export."""
    try:
        yield
    except BaseException:
        for place in folder.glob("[0-9]" * 4):
            shutil.rmtree(place, ignore_errors=True)
        (folder / "README.txt").unlink(missing_ok=True)
        raise


def _name(index: int) -> str:
    return f"{index + 1:04d}"


def _add_pack(folder: Path, manifest: _Manifest, cases: Sequence[Case]) -> str:
    name = _name(len(manifest.packs))
    _write(folder / name, cases)
    manifest.packs.append(_Pack([_Entry(case.name, case.has_rare_data, case.repeats) for case in cases]))
    return name


def _write(place: Path, cases: Sequence[Case]) -> None:
    graph, feeds = packed(cases)
    try:
        place.mkdir(parents=True, exist_ok=True)
        save(graph, place / "model.onnx")
        write_npz(place / "inputs.npz", feeds)
    except OSError as error:
        raise InputError(f"Cannot write {place}: {error.strerror}. Free some space or choose another path.") from error


def _read_pack(place: Path, pack: _Pack) -> tuple[list[Case], Outcome]:
    """The cases come from the files that were run, so that a later npufit with another suite can still import them."""
    graph, feeds = load(place / "model.onnx"), read_npz(place / "inputs.npz")
    cases = []
    for entry in pack.cases:
        prefix = prefix_for(entry.name)
        nodes = [node for node in graph.nodes if node.name.startswith(prefix)]
        outputs = [name for name in graph.outputs if name.startswith(prefix)]
        part = cut(graph, nodes, outputs) if nodes and outputs else None
        if part is None or not feeds.keys() >= part.inputs.keys():
            raise InputError(f"The model or the inputs in {place} are not the exported ones. Restore them.")
        own = {name: feeds[name] for name in part.inputs}
        cases.append(Case(entry.name, part, own, entry.has_rare_data, repeats=entry.repeats))
    if (note := place / "failed.txt").exists():
        if (place / "outputs.npz").exists():
            raise InputError(f"{place} has both outputs.npz and failed.txt. Remove the one that is out of date.")
        return cases, Outcome("crash", first_line(read_text(note).strip() or "it failed"))
    try:
        outcome = Outcome("ok", outputs=match_outputs(graph, read_npz(place / "outputs.npz")))
        return cases, replace(outcome, placement=read_placement(place / "placement.json"))
    except ToolchainError as error:
        raise InputError(f"{place}: {error}") from error


def _parts(cases: list[Case]) -> list[list[Case]]:
    """Each round costs the user a trip to the board, so a failure is split widely: by operator, or else evenly."""
    by_subject = [list(some) for _, some in groupby(cases, key=lambda case: case.subject)]
    if 1 < len(by_subject) <= _PARTS_OF_A_FAILURE:
        return by_subject
    size = -(-len(cases) // _PARTS_OF_A_FAILURE)
    return [cases[start : start + size] for start in range(0, len(cases), size)]
