"""The `network.c` that `stedgeai generate` writes: a function for each epoch, then the table that calls them."""

import re
from itertools import islice
from pathlib import Path

from npufit.rules.schema import Placement
from npufit.toolchain.build import BuildReport, BuildStep, Gap, Stage, mark_gap
from npufit.toolchain.text import last_match
from npufit.vendors.stedgeai.c_info import source_node
from npufit.vendors.stedgeai.console import TOOL, epoch, epoch_label

_FLAGS: dict[str, Placement] = {"pure_hw": "npu", "blob": "npu", "hybrid": "hybrid", "pure_sw": "cpu"}
_OWN_LINES = re.compile(r'/\* scheduling epoch=\d|\* GIT_BRANCH\s+"STAI|mapped on EmbedNets \(')
_VERSION = re.compile(r'GIT_BRANCH "STAI-(\d{1,3}\.\d{1,3})')
_SCHEDULED = re.compile(r"/\* scheduling epoch=(\d{1,6}) ")
_FUNCTION = re.compile(r"static void LL_ATON_(Start|End)_EpochBlock_(\d{1,6}) ?\(")
_TABLE = re.compile(r"\bLL_ATON_EpochBlockItems_\w{1,200} ?\(")
_CALLED = re.compile(r"_epoch_block = LL_ATON_(Start|End)_EpochBlock_(\d{1,6})\b")
_ROW_FLAGS = re.compile(r"EpochBlock_Flags_(pure_hw|blob|hybrid|pure_sw)\b")
_SPAN = re.compile(r"\.epoch_num = (\d{1,6}),\s\.last_epoch_num = (\d{1,6}),")
_NODE = re.compile(r"/\* kind=(\w{1,60}) node=(\S{1,400})")
_KERNEL = re.compile(r"Node (\S{1,400}) mapped on EmbedNets \((\w{1,9})\) as (\w{1,60})")
_SCALE = r"_quant_scale\[\] = \{ (\d{1,12}(?:\.\d{1,30})?(?:e[-+]\d{1,2})?)[ ,]"
_RESULT_SCALE = re.compile(rf"\bbuff_info_([A-Za-z0-9]{{1,60}}_\d{{1,9}})_out_\d{{1,3}}{_SCALE}")
_WEIGHT_SCALE = re.compile(rf"_weights{_SCALE}")
_STAGES = (Stage(r"\A", r"scheduling DONE"), Stage(r"\A", r"LL_ATON_Internal_Buffers_Info"))
_MOST_FILES = 1000


def is_network(text: str) -> bool:
    return bool(_OWN_LINES.search(text))


def networks_in(folder: Path) -> list[Path]:
    """`--name` renames the file. Its opening comment tells it from a firmware's other C files."""
    sources = islice(folder.rglob("*.c"), _MOST_FILES)
    return sorted(path for path in sources if path.is_file() and _is_generated(path))


def _is_generated(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            return b"GIT_BRANCH" in (head := stream.read(4096)) and b"--onnx-input" in head
    except OSError:
        return False


def read_network(text: str, file: str) -> tuple[BuildReport, set[float]]:
    """`text` is tidy. The report, and the scales of results and weights, which alone identify the model."""
    code, table = [*_TABLE.split(text, maxsplit=1), ""][:2]
    _, *parts = _FUNCTION.split(code)
    defined, bodies = set(zip(parts[::3], parts[1::3])), dict.fromkeys(map(int, parts[1::3]), "")
    for number, body in zip(parts[1::3], parts[2::3]):
        bodies[int(number)] += body.partition("/* scheduling")[0]
    scales = {node: float(scale) for node, scale in _RESULT_SCALE.findall(table)}
    steps = {number: _step(number, body, scales) for number, body in bodies.items()}

    rows, is_closed, _ = table.partition("EpochBlock_Flags_last_eb")
    is_sound = bool(is_closed) and defined == set(_CALLED.findall(rows))
    listed = set(map(int, _SCHEDULED.findall(code)))
    end = 0
    for row in rows.split(".start_epoch_block")[1:]:
        flag, span = _ROW_FLAGS.search(row), _SPAN.search(row)
        if not flag or not span or not end < int(span[1]) <= int(span[2]):
            is_sound = False
            continue
        first, end = int(span[1]), int(span[2])
        listed.update(range(first, end + 1))
        step = steps.setdefault(first, BuildStep(epoch_label(*span.groups()), "npu"))
        if step.placement != _FLAGS[flag[1]]:  # the table and the code disagree, so the worse of them counts
            step.placement = max(step.placement, _FLAGS[flag[1]], key=["npu", "hybrid", "cpu"].index)
            is_sound = False
    is_sound = is_sound and bool(steps) and len(listed) == max(listed, default=0) + 1

    build = BuildReport(tool=TOOL, version=last_match(_VERSION, code), device="stm32n6", files=[file], built=True)
    build.steps = [step for _, step in sorted(steps.items())]
    build.counts = {place: sum(step.placement == place for step in build.steps) for place in ("cpu", "hybrid")}
    stops = text.count("{") != text.count("}") or not text.endswith(("}", "*/", "#endif"))
    mark_gap(build, text, _STAGES, lacks_rows=not is_sound, stops=stops)
    if not build.gap and not (text.startswith(("/*", "//")) and "GIT_BRANCH" in code):
        build.gap = Gap("excerpt", file)
    return build, {*scales.values(), *map(float, _WEIGHT_SCALE.findall(table))}


def _step(number: int, body: str, scales: dict[str, float]) -> BuildStep:
    """What the code of one epoch does, whatever the table says of it."""
    label, kernel = epoch_label(str(number)), _KERNEL.search(body)
    on_processor = _NODE.search(body.partition("[PROCESSOR")[2])
    is_software = bool(kernel) or "ll_sw_forward_" in body
    if not (on_processor or is_software):
        return BuildStep(label, "npu")
    op, node = on_processor.groups() if on_processor else (kernel[3], kernel[1]) if kernel else ("", "")
    step = epoch(label, "cpu" if is_software else "hybrid", op, lumps_hybrid=False)
    step.in_float = kernel is not None and kernel[2] == "FLOAT" and not step.conversion
    step.name = source_node(node)
    step.scales = sorted({*map(float, re.findall(_SCALE, body)), *filter(None, [scales.get(step.name)])})
    return step
