"""What TIDL prints while it imports and runs a model, from SDK 8.0 to 11.2."""

import re

from npufit.rules.schema import Placement
from npufit.toolchain.build import BuildReport, BuildStep, Stage
from npufit.toolchain.messages import find_messages
from npufit.toolchain.text import last_match, log_pattern
from npufit.vendors.tidl import vendor

TOOL = "TI TIDL"
_LONGEST_LINE = 2000

_BUILD = r"(\d\d_\d\d_\d\d_\d\d)\b"
_TOOLS = log_pattern(rf"TIDL Tools Version[ |:]{{1,4}}{_BUILD}")
_FIRMWARE = log_pattern(rf"C7x[ _]Firmware[ _]Version[ |:='\"]{{1,6}}{_BUILD}")
_SOCS = "j721e|j721s2|j784s4|j722s|am62a|am67a|am68pa|am68a|am69a"
_INSTALLED = log_pattern(rf"(?:tidl|sdk-rtos)[\w-]{{0,30}}?[_/-]{_BUILD}")
_DEVICE = log_pattern(rf"(?:\bSOC ?[=:] ?['\"]?|tidl_|sdk-rtos-|root@|tools/)({_SOCS})")
_MODEL = log_pattern(
    r"(?:Model \(Proto\) File|Model \(Flatbuf\) File) ?: ?[^\n]{0,400}?([^\s/\\]{1,200}\.(?:onnx|tflite))\b"
)
_TOTALS = log_pattern(
    r"subgraphs created are ?: ?(?P<parts>\d{1,6}),? ?-+ ?Offloaded Nodes ?-+ ?(?P<npu>\d{1,9}),"
    r" ?Total Nodes ?-+ ?(?P<all>\d{1,9})"
    r"|\bC7x (?:\| )?(?P<npu2>\d{1,9}) (?:\| )?(?P<parts2>\d{1,6})[\s|-]{1,400}CPU (?:\| )?(?P<cpu>\d{1,9})"
    r"|Preliminary number of subgraphs ?: ?(?P<parts3>\d{1,6}) ?,"
    r" (?P<npu3>\d{1,9}) nodes delegated out of (?P<all3>\d{1,9})"
)
_FINAL_TFLITE = log_pattern(r"Final number of subgraphs ?: ?(\d{1,6}) ?, (\d{1,9}) nodes delegated")
_BUILT = log_pattern(
    r"ALL MODEL CHECK PASSED|\d WARNINGS? 0 ERRORS?|Subgraph Compiled (?:Successfully|with \d{1,4} Warnings and 0 E)"
)
_EMULATED = log_pattern(r"REF_ONLY FLOW|PC emulation mode")
_ON_BOARD = log_pattern(r"\[C7x_\d ?\]|(?:Network|Sum of Layer) Cycles [1-9]|APP: Init")
_TIMES = log_pattern(r"Total time ?: ?(\d{1,9}\.?\d{0,9}), ?Offload Time ?: ?(\d{1,9}\.?\d{0,9})")
_OTHER_SIGNS = log_pattern(
    r"TIDL Process with|\[TIDL Import\]|TIDL Network File|Running float import|Preliminary subgraphs created"
)

_NATIVE = log_pattern(r"\[Optimization started\]")  # from 10.0, when it no longer names the model
_PARTITIONED = log_pattern(r"Subgraph Information Summary|Number of Subgraphs ?\||\bC7x \| \d|\bPreliminary ")
_IN_FLOAT = log_pattern(r"tensor_bits ?= ?32")
_CHECKED = r"ALL MODEL CHECK PASSED|\d WARNINGS? \d{1,4} ERRORS?|Subgraph Compiled"
_OPTIMIZED = r"Optimization (?:for \S{1,600} )?Completed"
_RUN = log_pattern(r"TIDL Process with")
_CALIBRATION = log_pattern(r"PC emulation mode to collect|Calibration iteration|Frame index")

_NODE = r"(?P<name>\S.*?)"
_CURRENT = log_pattern(rf"^Layer \d+ -+ layer name -+ {_NODE}$")
_CHECK = log_pattern(
    r"^(?:TIDL )?ALLOWLISTING(?: LAYER CHECK)? ?(?::|-+) ?(?:\[?TIDL_\w+\]? )?(?P<reason>.*?)(?: -+ file info.*)?$"
)
# Before 8.6 the checker calls its reason for sending a node to the CPU an error, although the build goes on.
_CAUSE_OF_DENIAL = log_pattern(r"(?m)^(?:ERROR|WARNING):(?= \[TIDL_\w{1,60}\].{0,999}\nUnsupported \(TIDL check\))")
_SOURCE_LINE = re.compile(r" ?-+ ?\[[^\[\]]{1,200}, ?\d+\]$")
_DENIALS_HEADER = log_pattern(r"^\|? ?Node ?\|? ?Node Name ?\|? ?Reason")
_DENIAL = log_pattern(r"^\| ?(?P<op>[A-Za-z]\w{0,60}) ?\| ?(?P<name>[^|]*?) ?\| ?(?P<reason>[^|]*?) ?\|?$")
_LEVEL = r"^(?:.{0,60}?\b(?:UNSUPPORTED|ERROR) ?: ?)?"
_OP_AND_NAME = r"-+ layer type -+ ?(?P<op>\w+), ?Node name ?-+ ?(?P<name>.*)$"
_TFLITE_NAME = r".{0,40}Tflite layer type -+ ?\d+ layer output name ?-+ ?(?P<name>.+)$"  # the type is only a number
_VERDICTS: list[tuple[Placement, re.Pattern[str]]] = [
    ("npu", log_pattern(rf"(?<!un)Supported TIDL layer type{_TFLITE_NAME}")),
    ("cpu", log_pattern(rf"(?P<reason>Unsupported \([\w ]{{1,20}}\)|Layer type not supported by TIDL){_TFLITE_NAME}")),
    ("cpu", log_pattern(r"Layer (?P<name>\S+) added to unsupported nodes (?P<reason>.{1,99}?) -+ tflite layer code")),
    ("npu", log_pattern(r"(?<!un)Supported TIDL layer type -+ ?(?P<op>[A-Za-z]\w*) -+ ?(?P<name>.*)$")),
    ("npu", log_pattern(rf"Layers? type supported by TIDL {_OP_AND_NAME}")),
    ("cpu", log_pattern(rf"{_LEVEL}(?P<reason>.{{1,200}}?) {_OP_AND_NAME}")),
    ("cpu", log_pattern(r"(?P<reason>Unsupported \(imports?\)) TIDL layer type .{0,30}op type -+ ?(?P<op>\w+)")),
    ("cpu", log_pattern(r"(?P<reason>Unsupported \(TIDL check\)) TIDL layer type -+ ?(?P<op>[A-Za-z]\w*)")),
    ("cpu", log_pattern(r"^Layer \d+ -+ op type -+ ?(?P<op>\w+), ?(?P<reason>.*not supported.*)$")),
    ("cpu", log_pattern(r"UNSUPPORTED ?: ?Allowlisting ?: ?Layer name -+ ?(?P<name>\S+) : ?(?P<reason>.*)$")),
]


def read_console(text: str) -> BuildReport:
    """`text` is tidy. Of several builds in one log the last counts."""
    build = BuildReport(tool=TOOL)
    text = _CAUSE_OF_DENIAL.sub("TIDL ALLOWLISTING LAYER CHECK:", text)
    totals = list(_TOTALS.finditer(text))
    if others := [found for found in totals if _counts(found) != _counts(totals[-1])]:
        build.notes.append("The log holds several builds; the last one is read.")
        whole, text = text, text[others[-1].end() :]
    else:
        whole = text
    if totals:
        build.partitions, npu, cpu = _counts(totals[-1])
        if final := _FINAL_TFLITE.findall(text):
            build.partitions, npu, cpu = int(final[-1][0]), int(final[-1][1]), npu + cpu - int(final[-1][1])
        build.counts = {"npu": npu, "cpu": cpu}
    build.version = last_match(_TOOLS, whole) or last_match(_INSTALLED, whole)
    build.firmware, build.device = last_match(_FIRMWARE, whole), last_match(_DEVICE, whole).lower()
    build.model, build.built = last_match(_MODEL, text), bool(_BUILT.search(text))
    is_native = not totals and (build.model or _NATIVE.search(text))
    if is_native and build.built:  # the TIDL-RT importer builds all of a model or nothing
        build.partitions, build.counts = 1, {"cpu": 0}
    build.platform = "board" if _ON_BOARD.search(text) else "emulator" if _EMULATED.search(text) else "compiler"
    build.messages = find_messages(text, vendor)
    # Inference prints every verdict again, and those without a name must not count twice.
    passes = [_verdicts(part) for part in _split(text)]
    named = {step.name: step for steps in passes for step in sorted(steps, key=_is_denial) if step.name}
    build.steps = [*named.values(), *max(([one for one in steps if not one.name] for steps in passes), key=len)]
    for total, offloaded in _TIMES.findall(text)[-1:]:
        if float(offloaded):  # it is 0 in a compile run, whose total is the time of the import
            build.milliseconds = float(total)
            outside = float(total) - float(offloaded)
            build.notes.append(f"Of {float(total):g} ms an inference, {outside:.2f} ms are spent outside the C7x.")
    return build


def stages(text: str) -> list[Stage]:
    end = _end_of_subgraph(text)
    return [
        Stage(r"Model Compilation Started|Parsing Started", rf"Parsing Completed|{_OPTIMIZED}|{_CHECKED}"),
        Stage(r"Optimization (?:for \S{1,600} )?Started|Calibration (?:for \S{1,600} Started|iteration)", end),
        Stage(r"Model \((?:Proto|Flatbuf)\) File|Running (?:float inference|fixed point mode)", _CHECKED),
        Stage(r"Running float import", r"Running (?:float inference|fixed point mode)"),
        Stage(_RUN.pattern, r"\bT ?\d"),
        Stage(r"Network Cycles [1-9]", r"Sum of Layer Cycles"),
    ]


def lacks_subgraphs(text: str, build: BuildReport) -> bool:
    """Whether a build has stated its subgraphs and does not finish each. Inference states them too."""
    *before, after = _PARTITIONED.split(re.split("(?i)libtidl_onnxrt_EP loaded", text)[0])
    finished = len(re.findall(_end_of_subgraph(text), after, re.IGNORECASE))
    return bool(before) and (build.partitions is None or finished < build.partitions)


def is_run(text: str) -> bool:
    """Whether it is a log of TIDL-RT's inference program, which never says where nodes run."""
    return bool(_RUN.search(text)) and not _CALIBRATION.search(text)


def _end_of_subgraph(text: str) -> str:
    """From 10.0 a build in float prints no verdict of the model check."""
    return rf"{_CHECKED}|{_OPTIMIZED}" if _IN_FLOAT.search(text) else _CHECKED


def is_tidl(text: str) -> bool:
    return bool(_OTHER_SIGNS.search(text) or _CURRENT.search(text))


def version_by_wording(text: str) -> str:
    """Before 10.0 a log states no version, but the newest known rules would be far off."""
    if re.search(r"\[TIDL Import\]|Subgraph Information Summary|Subgraph Compiled", text, re.IGNORECASE):
        return ""
    if re.search(r"Unsupported \(import\) TIDL layer type -+ 0 op type", text, re.IGNORECASE):
        return "8.0"
    if re.search(r"Number of input dims \d+ != 4", text, re.IGNORECASE):
        return "8.6"
    is_old = re.search(r"MODEL CHECK PASSED|\d WARNINGS \d|Preliminary subgraphs|TIDL layer type|: \[TIDL_", text, re.I)
    return "9.2" if is_old else ""


def _counts(found: re.Match[str]) -> tuple[int, int, int]:
    """Subgraphs, nodes on the NPU and nodes on the CPU."""
    npu = int(found["npu"] or found["npu2"] or found["npu3"])
    cpu = int(found["cpu"]) if found["cpu"] else max(0, int(found["all"] or found["all3"]) - npu)
    return int(found["parts"] or found["parts2"] or found["parts3"]), npu, cpu


def _split(text: str) -> list[str]:
    starts = [0, *(found.end() for found in _TOTALS.finditer(text))]
    return [text[start:end] for start, end in zip(starts, [*starts[1:], len(text)])]


def _is_denial(step: BuildStep) -> bool:
    """A node that passes on its own can still be sent to the CPU with its subgraph."""
    return step.placement == "cpu"


def _verdicts(text: str) -> list[BuildStep]:
    steps: list[BuildStep] = []
    current, cause, in_table = "", "", False
    for whole_line in text.split("\n"):
        line = _SOURCE_LINE.sub("", whole_line[:_LONGEST_LINE])
        if _DENIALS_HEADER.match(line):
            in_table = True
        elif in_table and (row := _DENIAL.match(line)):
            steps.append(BuildStep(row["name"], "cpu", row["op"], row["name"], row["reason"]))
        elif found := _CURRENT.match(line):
            current, cause = found["name"], ""
        elif found := _CHECK.match(line):
            cause = found["reason"]
        elif step := _verdict(line):
            step.name = step.name or current
            step.label = step.name or f"a {step.op}"
            step.reason = (cause or step.reason) if step.placement == "cpu" else ""
            steps.append(step)
            current = cause = ""
        in_table = in_table and line.startswith(("|", "-", "Node"))
    return steps


def _verdict(line: str) -> BuildStep | None:
    for placement, pattern in _VERDICTS:
        if found := pattern.search(line):
            fields = found.groupdict()
            return BuildStep(
                "", placement, fields.get("op", ""), fields.get("name", "").strip(), fields.get("reason", "")
            )
    return None
