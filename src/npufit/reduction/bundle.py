"""Writes a reproducer: the model, its data, a report for the vendor's forum and a script that shows the fault.

A file in the folder is replaced or removed only if npufit wrote it and nobody has changed it since.
"""

import hashlib
import io
import os
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from npufit.device.cutter import Cutter
from npufit.device.examination import KnownPrecision
from npufit.device.fault import FaultKind
from npufit.device.piece import Piece, is_plain_array, plain_arrays
from npufit.errors import InputError
from npufit.files import check_destination, output_folder, require_writable
from npufit.graph import Array, Graph
from npufit.graph.operators import is_qdq_node
from npufit.numerics.data.arrays import write_npz
from npufit.numerics.diagnosis import heat_maps
from npufit.numerics.measures import peak
from npufit.numerics.noise import OutputVerdict
from npufit.numerics.precision import stated_params
from npufit.numerics.reference import Feeds
from npufit.plugins import vendors as installed_vendors
from npufit.reduction import forum, vendors
from npufit.reduction.checks import Person, UserCheck, write_piece
from npufit.reduction.matching import CheckAnswer, TriedPiece, diagnosis_of, verdicts_of, worst_wrong
from npufit.reduction.messages import ModelWords, is_public_option
from npufit.reduction.naming import custom_operators, neutral_names
from npufit.reduction.reproducer import FORMAT, KeptNode, Original, Reproducer, Setup
from npufit.reduction.secrets import originals
from npufit.reduction.tester import STATE_FILE
from npufit.rules.target import Target
from npufit.toolchain.interface import Outcome, Toolchain
from npufit.toolchain.process import interruptions_held

_UNMEASURED_SHARE = 0.05  # of an output's peak: the script's tolerance when no device output was seen
_GAP = 12  # pixels between the pictures

MANIFEST = "reproducer.json"
FILE_NAMES = (
    *("model.onnx", "model.onnx.data", "inputs.npz", "expected.npz", "actual.npz"),
    *("report.md", "repro.py", "heatmap.png"),
)


def write_bundle(
    folder: Path,
    graph: Graph,
    feeds: Feeds,
    kind: FaultKind,
    outcome: Outcome,
    toolchain: Toolchain,
    target: Target,
    *,
    synthetic: Collection[str] = (),
) -> Reproducer:
    """Writes the reproducer of a small graph that `toolchain` has just failed on with `outcome`. Makes no call.

    Values cannot be replaced without a call to prove that the fault survives. So they stay, and the report lists all
    but those that `synthetic` names. Raises InputError when `folder` holds files of the user's that would be lost.
    """
    check_folder(folder, graph.source.files)
    candidate = Cutter(graph, feeds, synthetic=synthetic).whole()
    message, outputs, verdicts = outcome.message, None, {}
    if kind == "fallback":
        message = next(iter(outcome.reasons.values()), "")
    elif kind == "wrong-result":
        outputs = dict(outcome.outputs)
        verdicts = verdicts_of(candidate, outputs, KnownPrecision.of(target, toolchain))
        message = diagnosis_of(wrong).words if (wrong := worst_wrong(verdicts)) else ""
    tried = TriedPiece(candidate, CheckAnswer("shows", kind, message=message), outputs, verdicts)
    result = describe(tried, setup_of(toolchain, target, {}))
    write_reproducer(folder, result, tried, target)
    return result


def write_reproducer(folder: Path, result: Reproducer, tried: TriedPiece, target: Target) -> None:
    """Stores the very candidate that last showed the fault, and lists the files in `result`."""
    candidate, actual, wrong = tried.piece, tried.outputs, worst_wrong(tried.verdicts)
    vendor = vendors.template_of(target)
    try:
        with output_folder(folder), tempfile.TemporaryDirectory(prefix=".npufit-", dir=folder) as scratch:
            draft = Path(scratch)
            write_piece(candidate, draft)
            if (maker := target.vendor) and maker.input_file:
                maker.write_inputs(list(plain_arrays(candidate.feeds).values()), draft / maker.input_file)
            if actual is not None:
                write_npz(draft / "actual.npz", plain_arrays(actual))
            if wrong and wrong.seen and wrong.seen.expected.size:
                _write_heat_map(wrong.seen.expected, wrong.seen.actual, draft / "heatmap.png")
            script = vendors.script(vendor, candidate, result, _tolerances(candidate, tried.verdicts))
            (draft / "repro.py").write_text(script, "utf-8")
            (draft / "report.md").write_text(forum.report(result, candidate, wrong, vendor), "utf-8")
            result.files = _publish(draft, folder)
    except OSError as error:
        raise InputError(f"Cannot write into {folder}: {error.strerror}. Free some space, then run again.") from error


def setup_of(toolchain: Toolchain, target: Target, options: Mapping[str, str]) -> Setup:
    """Where the fault was seen, without the tool options that may name a path, a host or a credential."""
    setup = Setup(
        target=target.name,
        device=target.device.title if target.device else None,
        sdk=target.tools or None,
        firmware=target.firmware or None,
        precision=target.precision or toolchain.float_precision,
        time_limit=None if isinstance(toolchain, Person) else toolchain.time_limit,
        platform=toolchain.name if isinstance(toolchain, UserCheck) else toolchain.platform,
    )
    if not isinstance(toolchain, UserCheck):
        private = {key for vendor in installed_vendors() for key in vendor.private_options}
        setup.toolchain, setup.version = toolchain.name, toolchain.version
        given = {**toolchain.implied_options, **options}
        setup.options = {key: one for key, one in given.items() if key not in private and is_public_option(key, one)}
    return setup


def describe(tried: TriedPiece, setup: Setup) -> Reproducer:
    """What the model and its answer tell. How it was found is for the caller to add."""
    candidate, answer = tried.piece, tried.answer
    graph = candidate.graph
    message = (
        f"{answer.message} ({answer.ending})" if answer.message and answer.ending else answer.message or answer.ending
    )
    if answer.kind != "wrong-result":  # that is told in npufit's own words
        message = ModelWords(graph).redacted(message)
    return Reproducer(
        operators_before=len(_operators(graph)),
        fault=answer.kind,
        message=message,
        setup=setup,
        operators=_operators(graph),
        inputs={name: list(array.shape) for name, array in candidate.feeds.items()},
        original_data=[Original(one.label, one.role, list(one.array.shape)) for one in originals(candidate)],
        original_names=[name for name in neutral_names(graph) if name not in candidate.old_names],
        custom_operators=custom_operators(graph),
        anonymized=bool(candidate.old_names),
    )


def _operators(graph: Graph) -> list[KeptNode]:
    nodes = [node for node in graph.nodes if not is_qdq_node(graph, node)] or graph.nodes
    return [KeptNode(node.name, node.op) for node in nodes]


def _tolerances(candidate: Piece, verdicts: Mapping[str, OutputVerdict]) -> dict[str, float]:
    """One number an output for the script: the noise, but below the error that was seen, however it was found."""
    tolerances = {}
    for name, expected in (candidate.expected or {}).items():
        if not is_plain_array(expected) or not expected.size:
            continue
        quant, verdict = stated_params(candidate.graph, name), verdicts.get(name)
        is_real = expected.dtype.kind == "f"
        tolerance = _UNMEASURED_SHARE * peak(expected) if is_real else 2.0 if quant else 0.0
        if verdict and verdict.seen and verdict.assessment and is_real:
            with np.errstate(invalid="ignore"):  # infinities on both sides
                errors = np.abs(verdict.seen.actual - verdict.seen.expected)
            noise, error = peak(np.asarray(verdict.assessment.tolerance)), peak(errors)
            tolerance = min(noise, error / 2) if verdict.is_wrong and error else max(noise, 2 * error) or tolerance
        tolerances[name] = float(tolerance)
    return tolerances


def _write_heat_map(expected: Array, actual: Array, path: Path) -> None:
    maps = heat_maps(expected, actual)
    pictures = [Image.open(io.BytesIO(png)) for png in (maps.reference, maps.device, maps.difference)]
    width, height = pictures[0].size
    sheet = Image.new("RGB", (3 * width + 2 * _GAP, height), "gray")
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (index * (width + _GAP), 0))
    sheet.save(path)


class _Manifest(msgspec.Struct):
    npufit_reproducer: int  # the format
    sha256: dict[str, str] = {}


def check_folder(folder: Path, inputs: Collection[Path] = ()) -> list[Path]:
    """Refuse a folder that cannot take a bundle without loss. Returns the files of an earlier bundle in it."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder for the reproducer.")
    names = dict.fromkeys((*FILE_NAMES, *(vendor.input_file for vendor in installed_vendors() if vendor.input_file)))
    present = [folder / name for name in (MANIFEST, STATE_FILE, *names) if os.path.lexists(folder / name)]
    require_writable(folder)
    for path in present:
        if path.is_symlink() or not path.is_file():
            what = "a link" if path.is_symlink() else "no plain file"
            raise InputError(f"{path} is {what}, and would be overwritten. Move it, or choose another folder.")
        require_writable(path)
    recorded, earlier = _recorded(folder), [path for path in present if path.name in names]
    for path in earlier:
        check_destination(path, inputs, lambda file: recorded.get(file.name) == _file_digest(file))
    return earlier


def _publish(draft: Path, folder: Path) -> list[str]:
    """Move a finished bundle in. An earlier one is touched only once nothing is left to write."""
    files = sorted(draft.iterdir())
    manifest = _Manifest(FORMAT, {path.name: _file_digest(path) for path in files})
    (draft / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
    earlier = check_folder(folder)
    with interruptions_held():
        for path in earlier:
            path.unlink()
        for path in (draft / MANIFEST, *files):  # the manifest first, so that after a kill every file is known as ours
            path.replace(folder / path.name)
    return [*manifest.sha256, MANIFEST]


def _file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _recorded(folder: Path) -> dict[str, str]:
    path = folder / MANIFEST
    if not os.path.lexists(path):
        return {}
    try:
        manifest = msgspec.json.decode(path.read_bytes(), type=_Manifest)
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"{path} would be overwritten, and is not npufit's. Choose another folder.") from error
    if manifest.npufit_reproducer != FORMAT:
        raise InputError(f"{folder} holds a reproducer of format {manifest.npufit_reproducer}. Choose another folder.")
    return manifest.sha256
