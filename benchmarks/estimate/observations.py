"""ST's published times and memory, each with the work that npufit sees in the same model."""

import csv
import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cache
from statistics import median

import npufit
from benchmarks.estimate.mobilenets import mobilenet
from npufit.estimation import Costs
from npufit.estimation.memory import buffers, divided, peak_bytes
from npufit.estimation.pricing import Task
from npufit.estimation.workload import Workload
from npufit.graph import load
from npufit.prediction.check import check_nodes
from npufit.rules.target import resolve

# The first word that a model's name holds gives its family. Ultralytics' detectors share their blocks, and so are one.
_FAMILIES = {
    "ssd": "ssd",
    "yolo_x": "yolox",
    "yolo": "yolo",
    "mobilenet_v1": "mobilenet-v1",
    "mobilenet_v2": "mobilenet-v2",
    "facenet": "mobilenet-v2",
    "face": "blazeface",
    "stft": "tcn",
    "ppocr": "ppocr",
    "baseline": "one layer",
    "spatial_cnn": "one layer",
}
_CLASSES = {"food-101": 101, "ImageNet": 1000, "person": 2, "flowers": 5}
_MOBILENET = re.compile(r"([\w-]+)/mobilenet_v(\d)_([\d.]+)_(\d+)")
_SIZE = re.compile(r"(?<=_)\d{3}(?=_)")
_FULL_SPEED_MHZ = 800


@dataclass(frozen=True)
class Observation:
    name: str
    family: str
    origin: str  # file, rebuilt or resized for a whole model; epochs or compiler for its parts
    sdk: str
    tasks: Counter
    ms: float | None = None
    other_ms: float = 0.0  # of the estimate: boundaries, conversions and spills, whose constants are not fitted
    live_bytes: int = 0  # on the chip
    external_bytes: int = 0
    activation_bytes: float | None = None
    weight: float = 1.0

    @property
    def is_whole(self):
        return self.origin in ("file", "rebuilt", "resized")


def family_of(name):
    return next(family for word, family in _FAMILIES.items() if word in name)


def stm32mp25(shared):
    return list(_zoo(shared / "vendor-results/timings/stm32mp25_zoo.csv", "stm32mp25"))


def stm32n6(shared):
    timings = shared / "vendor-results/timings"
    found = [*_zoo(timings / "stm32n6_zoo.csv", "stm32n6"), *_board_runs(timings), *_epochs(timings)]
    for folder in sorted([*shared.glob("vendor-results/n6-builds/*/"), *shared.glob("samples/st-pairs/*/")]):
        found += _builds(folder)
    return found


def _rows(path):
    with path.open() as stream:
        return list(csv.DictReader(stream))


@cache
def _graph(path):
    return load(path.resolve())


def _seen(name, origin, graph, chip, sdk):
    target, graph = resolve(chip, sdk), graph.as_in_file()
    result, costs, ops = check_nodes(graph, target), Costs(target), list(graph.ops())
    placements = {node: one.placement for node, one in zip(graph.nodes, result.nodes)}
    tasks = {op.node: costs.task(op, placements[op.node]) for op in ops}
    other = result.estimate.spill_ms + sum(one.ms for one in result.estimate.overheads)
    peaks = map(peak_bytes, divided(buffers(graph, ops, placements, tasks, costs), costs.chip.memory))
    return Observation(name, family_of(name), origin, target.sdk, Counter(tasks.values()), None, other, *peaks)


def _resized(seen, name, area):
    """The same convolutional network on an input with `area` times the pixels."""

    def scaled(task):
        sizes = {key: round(getattr(task.work, key) * area) for key in ("steps", "read", "written")}
        return task._replace(work=task.work._replace(**sizes), converted=round(task.converted * area))

    tasks = Counter(map(scaled, seen.tasks.elements()))
    sizes = {"other_ms": seen.other_ms * area, "live_bytes": round(seen.live_bytes * area)}
    return replace(seen, name=name, origin="resized", tasks=tasks, **sizes)


def _zoo(path, chip):
    rows = _rows(path)
    local = {_SIZE.sub("", row["model"]): row for row in rows if row["local_model"]}
    for row in rows:
        name, sdk = row["model"], row.get("stedgeai")
        if row["local_model"]:
            seen = _seen(name, "file", _graph(path.parent / row["local_model"]), chip, sdk)
        elif named := _MOBILENET.match(name):
            data, version, width, size = named.groups()
            colours = 1 if "grayscale" in name else 3
            graph = load(mobilenet(int(version), float(width), int(size), _CLASSES[data], colours=colours))
            seen = _seen(name, "rebuilt", graph, chip, sdk)
        elif twin := local.get(_SIZE.sub("", name)):
            area = (int(_SIZE.search(name)[0]) / int(_SIZE.search(twin["model"])[0])) ** 2
            seen = _resized(_seen(name, "file", _graph(path.parent / twin["local_model"]), chip, sdk), name, area)
        else:
            continue
        kib = float(row.get("internal_ram_kib") or 0) + float(row.get("external_ram_kib") or 0)
        yield replace(seen, ms=float(row["ms"]), activation_bytes=kib * 1024 or None)


def _board_runs(timings):
    """Only those at full speed: the slower ones also read their flash at another rate, which they do not state."""
    times = defaultdict(list)
    for row in _rows(timings / "stm32n6_board_runs.csv"):
        if row["cpu/bus_mhz"].startswith(str(_FULL_SPEED_MHZ)):
            times[row["model"], row["local_model"]].append(float(row["ms"]))
    for (name, path), runs in times.items():
        seen = _seen(name, "file", _graph(timings / path), "stm32n6", "2.2")
        yield replace(seen, ms=median(runs), weight=0.25 if seen.family == "one layer" else 1.0)


def _epochs(timings):
    """The software and hybrid epochs of the timed logs, by CPU cycles, each with the node that `check --log` finds."""
    for row in _rows(timings / "stm32n6_board_runs.csv"):
        model = (timings / row["local_model"]).resolve()
        logs = [*model.parent.glob(f"log_{row['stedgeai']}*"), *model.parent.glob(f"{row['stedgeai']}_report.txt")]
        if family_of(row["model"]) == "one layer" or not logs:
            continue
        graph, result = _graph(model), npufit.check(model, log=logs[0])
        costs, clock = Costs(resolve("stm32n6")), int(row["cpu/bus_mhz"].partition("/")[0]) / _FULL_SPEED_MHZ
        timed = [(graph.op(node), one) for node, one in zip(graph.nodes, result.nodes) if one.milliseconds]
        for op, one in timed:
            tasks, name = Counter([costs.task(op, one.placement)]), f"{row['model']} {op.type}"
            ms, weight = one.milliseconds * clock, 0.25
            yield Observation(name, family_of(row["model"]), "epochs", result.sdk, tasks, ms, weight=weight)


def _builds(folder):
    """The memory that each release of the compiler allocated, and its cycles for the Convs."""
    model, totals = next(iter(sorted(folder.glob("model.*"))), None), {}
    for report in sorted(folder.glob("*.txt")):
        text = report.read_text(errors="replace")
        stated = re.findall(r"Total:.*activations: +([\d.]+) +(k|M)B", text)
        if stated and (sdk := re.search(r"\d\.\d", report.name)):
            totals[sdk[0]] = float(stated[-1][0]) * (1024 if stated[-1][1] == "k" else 1024**2)
    for sdk, total in totals.items():
        if family_of(folder.name) != "one layer":
            yield replace(_seen(f"{folder.name} {sdk}", "file", _graph(model), "stm32n6", sdk), activation_bytes=total)
    for path in sorted(folder.glob("*c_info*.json"))[-1:]:
        cycles = dict(_conv_cycles(json.loads(path.read_text())))
        for work, count in cycles.items():
            # The compiler's cycles leave out the start of the epoch, and the time that weights take to load.
            tasks, ms = Counter([Task(work._replace(launches=0, weights=1), "npu")]), count / 1e6
            yield Observation(folder.name, family_of(folder.name), "compiler", "2.2", tasks, ms, weight=2 / len(cycles))


def _conv_cycles(info):
    """Of each epoch that holds one ordinary Conv, its workload and its cycles of the NPU's 1 GHz."""
    held = {one["id"]: one for one in info.get("buffers", ())}
    cycles = {one["node_id"]: one["compute_cycles"] for one in info.get("power_estimates", ())}
    for epoch in info["graphs"][0]["nodes"] if cycles else ():
        operands, results = ([held[at] for at in epoch[side] if at in held] for side in ("inputs", "outputs"))
        kernels = {tuple(one["shape"]) for one in operands if one["is_param"] and len(one["shape"]) == 4}
        sources = {tuple(one["shape"]) for one in operands if not one["is_param"]}
        targets = {tuple(one["shape"]) for one in results}
        if {len(kernels), len(sources), len(targets)} != {1} or not cycles.get(epoch["id"]):
            continue
        (outputs, inputs, *window), source, result = kernels.pop(), sources.pop(), targets.pop()
        if len(source) == len(result) == 4 and (source[1], result[1]) == (inputs, outputs):
            read, written, taps = inputs * source[2] * source[3], outputs * result[2] * result[3], window[0] * window[1]
            kernel, is_strided = "window" if taps > 1 else "pointwise", taps > 1 and source[2] >= 2 * result[2] - 1
            work = Workload(kernel, written * inputs * taps, read, written, 0, inputs, outputs, is_strided)
            yield work, cycles[epoch["id"]]
