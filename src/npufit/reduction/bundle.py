"""Writes a reproducer: the model, its data, a report for the vendor's forum and a script that shows the fault."""

import io
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from msgspec import structs
from PIL import Image

from npufit.device.parts import Parts
from npufit.device.piece import Piece, is_plain_array, plain_arrays
from npufit.errors import InputError
from npufit.files import output_folder
from npufit.graph import Array, Graph
from npufit.graph.operators import is_qdq_node
from npufit.numerics.data.arrays import write_npz
from npufit.numerics.diagnosis import heat_maps
from npufit.numerics.grids import stated_grid
from npufit.numerics.measures import peak
from npufit.numerics.noise import OutputVerdict
from npufit.numerics.reference import Feeds
from npufit.reduction import forum, vendors
from npufit.reduction.device import diagnosis_of, setup_with, verdicts_of, worst_wrong
from npufit.reduction.faults import Observation, write_candidate
from npufit.reduction.folder import check_folder, publish
from npufit.reduction.journal import Answer, FaultKind
from npufit.reduction.messages import Vocabulary
from npufit.reduction.naming import custom_operators, neutral_names
from npufit.reduction.result import History, KeptNode, Original, ReduceResult, Setup
from npufit.reduction.stored import originals
from npufit.reduction.trials import Shown
from npufit.rules.target import Target
from npufit.toolchain.seam import Outcome, Toolchain

_UNMEASURED_SHARE = 0.05  # of an output's peak: the script's tolerance when no device output was seen
_GAP = 12  # pixels between the pictures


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
    settings: Mapping[str, str] | None = None,
) -> ReduceResult:
    """The reproducer of a small graph that `toolchain` has just failed on with `outcome`. Makes no call.

    Values cannot be replaced without a call to prove that the fault survives. So they stay, and the report lists all
    but those that `synthetic` names. Raises InputError when `folder` holds files of the user's that would be lost.
    """
    check_folder(folder, graph.source.files)
    candidate = Parts(graph, feeds, synthetic=synthetic).whole()
    setup = setup_with(toolchain, target, settings or {})
    message, outputs = outcome.message, None
    if kind == "fallback":
        message = next(iter(outcome.reasons.values()), "")
    elif kind == "wrong-result":
        outputs = dict(outcome.outputs)
        wrong = worst_wrong(verdicts_of(candidate, outputs, setup.precision, target.usual_precision))
        message = diagnosis_of(wrong).words if wrong else ""
    answer = Answer("shows", kind, message=message)
    history = History(operators_before=len(_operators(graph)))
    return write_shown(folder, Shown(candidate, Observation(answer, outputs)), history, setup, target)


def write_shown(folder: Path, shown: Shown, history: History, setup: Setup, target: Target) -> ReduceResult:
    """Stores the very candidate that last showed the fault."""
    candidate, actual = shown.candidate, shown.observation.outputs
    result = _result(shown, history, setup)
    verdicts = verdicts_of(candidate, actual, setup.precision, target.usual_precision) if actual else {}
    wrong = worst_wrong(verdicts)
    vendor = vendors.template_of(target)
    try:
        with output_folder(folder), tempfile.TemporaryDirectory(prefix=".npufit-", dir=folder) as scratch:
            draft = Path(scratch)
            write_candidate(candidate, draft)
            vendors.write_inputs(target, candidate, draft)
            if actual is not None:
                write_npz(draft / "actual.npz", plain_arrays(actual))
            if wrong and wrong.seen and wrong.seen.expected.size:
                _write_heat_map(wrong.seen.expected, wrong.seen.actual, draft / "heatmap.png")
            script = vendors.script(vendor, candidate, result, _tolerances(candidate, verdicts))
            (draft / "repro.py").write_text(script, "utf-8")
            (draft / "report.md").write_text(forum.report(result, candidate, wrong, vendor), "utf-8")
            result.files = publish(draft, folder)
    except OSError as error:
        raise InputError(f"Cannot write into {folder}: {error.strerror}. Free some space, then run again.") from error
    return result


def _result(shown: Shown, history: History, setup: Setup) -> ReduceResult:
    candidate, answer = shown.candidate, shown.observation.answer
    graph = candidate.graph
    message = (
        f"{answer.message} ({answer.ending})" if answer.message and answer.ending else answer.message or answer.ending
    )
    if answer.kind != "wrong-result":  # that is told in npufit's own words
        message = Vocabulary(graph).scrubbed(message)
    return ReduceResult(
        **structs.asdict(history),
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
        grid, verdict = stated_grid(candidate.graph, name), verdicts.get(name)
        is_real = expected.dtype.kind == "f"
        tolerance = _UNMEASURED_SHARE * peak(expected) if is_real else 2.0 if grid else 0.0
        if verdict and verdict.seen and verdict.assessment and is_real:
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
