"""The suite as files, for a board that no command can reach: export it, run it by any means, import the outputs."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from msgspec import Struct

from npufit.device.packing import next_pack
from npufit.device.session import Progress
from npufit.errors import InputError, ToolchainError, first_line
from npufit.files import output_folder, read_text, require_writable, write_text
from npufit.graph import cut, load, save
from npufit.graph.packing import Pack
from npufit.numerics.data.arrays import read_npz, write_npz
from npufit.probing.case import Case, prefix_for
from npufit.probing.model_cases import on_worst_samples
from npufit.probing.profile import Measurements
from npufit.probing.result import CaseVerdict
from npufit.probing.verdicts import allow_for_loud_noise, classify, settle_precision
from npufit.rules.target import Target
from npufit.toolchain.interface import Outcome
from npufit.toolchain.journal import FORMAT, Versioned, read_versioned, write_versioned
from npufit.toolchain.runner import match_outputs, read_placement

MANIFEST = "suite.json"
_PARTS_OF_A_FAILURE = 8
_README = """Each numbered folder holds model.onnx and inputs.npz. Run each, and save beside them:

  outputs.npz      the outputs, by name or else in the model's order
  placement.json   optional: node name to "npu" or "cpu"
  failed.txt       instead of these, if the build or the run fails or hangs; it may hold the error message

Then: npufit probe --import THIS_FOLDER -o profile.toml

That splits each folder that failed into smaller new ones. Run those, and import again.
"""


class _ExportedCase(Struct):
    name: str
    has_rare_data: bool = False
    repeats: str = ""


class _ExportedPack(Struct):
    cases: list[_ExportedCase]
    is_split: bool = False


class _Manifest(Versioned):
    is_thorough: bool
    packs: list[_ExportedPack]


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Choose another.")


def export_suite(
    folder: Path, cases: Sequence[Case], pack_size: int, progress: Progress, *, is_thorough: bool
) -> list[str]:
    """Writes a numbered folder for each pack, and returns their names."""
    manifest, pending = _Manifest(FORMAT, is_thorough, []), cases
    with output_folder(folder):
        try:
            while pack := next_pack(pending, pack_size, most_nodes=math.inf):
                progress("Writing", len(cases) - len(pending), len(cases))
                _add_pack(folder, manifest, pack)
                pending = [case for case in pending if case not in pack]
            write_text(folder / "README.txt", _README)
            write_versioned(folder / MANIFEST, manifest)
        except BaseException:  # half a suite cannot be imported, and would stand in the way of the next export
            for place in folder.glob("[0-9]" * 4):
                shutil.rmtree(place, ignore_errors=True)
            (folder / "README.txt").unlink(missing_ok=True)
            raise
    return [_name(index) for index in range(len(manifest.packs))]


def import_suite(folder: Path, target: Target, progress: Progress) -> Measurements:
    """Judges the outputs that are there, and splits each pack that failed into new folders."""
    manifest = read_versioned(folder / MANIFEST, _Manifest, "Give a folder that --export wrote.")
    cases: list[Case] = []
    measured: dict[str, CaseVerdict] = {}
    failures: list[tuple[_ExportedPack, list[Case]]] = []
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
        else:
            cases += some
            measured |= {case.name: classify(case, outcome, target.precision, target.usual_precision) for case in some}
    if not cases and not failures:
        raise InputError(f"No folder in {folder} has an outputs.npz or a failed.txt yet. Its README.txt says how.")
    if failures:
        require_writable(folder)
        for pack, some in failures:
            pack.is_split = True
            pending += [_add_pack(folder, manifest, part) for part in _parts(some)]
        write_versioned(folder / MANIFEST, manifest)
    settle_precision(cases, measured)
    cases = on_worst_samples(cases, measured)
    allow_for_loud_noise(cases, measured)
    return Measurements(cases, measured, manifest.is_thorough and not pending, pending=pending)


def _name(index: int) -> str:
    return f"{index + 1:04d}"


def _add_pack(folder: Path, manifest: _Manifest, cases: Sequence[Case]) -> str:
    place, pack = folder / _name(len(manifest.packs)), Pack([case.graph for case in cases], renames=False)
    try:
        place.mkdir(parents=True, exist_ok=True)
        save(pack.graph, place / "model.onnx")
        write_npz(place / "inputs.npz", pack.joined([case.feeds for case in cases]))
    except OSError as error:
        raise InputError(f"Cannot write {place}: {error.strerror}. Free some space or choose another path.") from error
    manifest.packs.append(_ExportedPack([_ExportedCase(case.name, case.has_rare_data, case.repeats) for case in cases]))
    return place.name


def _read_pack(place: Path, pack: _ExportedPack) -> tuple[list[Case], Outcome]:
    """Takes the cases from the files that were run, so that a later npufit with another suite can still import them."""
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
        cases.append(Case(part, own, name=entry.name, has_rare_data=entry.has_rare_data, repeats=entry.repeats))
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
    """Splits a failed pack by operator, or else evenly. Widely, since each round costs the user a trip to the board."""
    by_subject = [list(some) for _, some in groupby(cases, key=lambda case: case.subject)]
    if 1 < len(by_subject) <= _PARTS_OF_A_FAILURE:
        return by_subject
    size = -(-len(cases) // _PARTS_OF_A_FAILURE)
    return [cases[start : start + size] for start in range(0, len(cases), size)]
