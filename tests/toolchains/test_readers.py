"""The log readers on synthetic output, in the shapes that saving and pasting give it."""

import html
import re
import time
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.errors import InputError
from npufit.plugins import vendors
from npufit.toolchain.logs import read_logs
from npufit.toolchain.messages import find_messages
from npufit.vendors.stedgeai import reports as st_reports
from npufit.vendors.tidl import artifacts
from npufit.vendors.tidl import reports as tidl_reports
from npufit.vendors.tidl.artifacts import read_timings
from tests.toolchains import synthetic

VENDORS = {vendor.folder.name: vendor for vendor in vendors()}


def each_line(form):
    return lambda text: "".join(form.format(line) for line in text.splitlines())


PASTES = [
    each_line("{}\r\n"),
    each_line("{}\n\n"),
    each_line("> {}\n"),
    each_line("    {}\t\n"),
    each_line("\x1b[32m{}\x1b[0m\n"),
    each_line("2026-06-16 21:38:16,983 [INFO] CmdLine:76 - {}\n"),
    each_line("2026-06-16T21:38:16.1234567Z {}\n"),
    each_line("{}\nPASS:  91%|######### | 90/99 [00:11<00:00, 21.08it/s]\r    \r"),
    lambda text: each_line("{}<br>")(html.escape(text)),
    lambda text: re.sub(" +", " ", text),
    lambda text: text.replace(" ", "\u00a0"),
    lambda text: text.replace("---", "\u2014").replace("--", "\u2013"),
    lambda text: text.replace("_", "\\_").replace("*", "\\*"),
    lambda text: f"Hello, why is this slow?\n```\n{text}```\nThanks",
]
EPOCHS = st.lists(
    st.sampled_from(["HW", "EC", ("SW", "Conv"), ("SW", "Softmax"), ("SW", "QuantizeLinear"), ("Hybrid", "Concat")]),
    min_size=1,
    max_size=30,
)
LOGS = [
    synthetic.TIDL_9,
    synthetic.TIDL_10,
    *synthetic.TIDL_ARTIFACTS.values(),
    "Layer, Layer Cycles\n1, 20\nlyrNum, procTime(us)\n1, 2.5\n",
    synthetic.epoch_table(["HW", ("SW", "Mul"), ("Hybrid", "Concat")]) + synthetic.timings([("", 1), ("SW", 2)]),
    synthetic.epoch_table(["EC", ("SW", "Relu")], "4.0.1") + "X-cross #1 n.a. 1 2 3 4 5 6 0.5 'y'\nO.0 10 i8[1]:1 7 7 ",
    synthetic.c_info([("NODE_SW", "Mul_2", "Mul")], "0" * 32),
]


@given(EPOCHS, st.sampled_from(["2.2.0-20266", "4.0.1-20581"]), st.sampled_from(PASTES))
def test_an_epoch_table_reads_back_however_it_is_pasted(epochs, version, paste):
    reading = st_reports.read_file("log", paste(synthetic.epoch_table(epochs, version)))
    places = {"SW": "cpu", "Hybrid": "hybrid"}
    expected = [("npu", "") if isinstance(one, str) else (places[one[0]], one[1]) for one in epochs]
    assert [(step.placement, step.op) for step in reading.build.steps] == expected
    assert reading.build.version == version
    assert reading.is_complete


@pytest.mark.parametrize("version", ["2.2.0-20266", "4.0.1-20581"])
def test_an_epoch_table_survives_losing_its_line_ends(version):
    text = synthetic.epoch_table(["HW", ("SW", "Conv"), "EC"], version).replace("\n", " ")
    assert [step.op for step in st_reports.read_file("log", text).build.steps] == ["", "Conv", ""]


@pytest.mark.parametrize("paste", PASTES)
@pytest.mark.parametrize("log", [synthetic.TIDL_9, synthetic.TIDL_10], ids=["9", "10"])
def test_a_tidl_log_reads_the_same_however_it_is_pasted(log, paste):
    clean, pasted = (tidl_reports.read_file("log", text).build for text in (log, paste(log)))
    assert (clean.partitions, clean.counts, clean.built) == (2, {"npu": 2, "cpu": 1}, True)
    assert [step.op for step in clean.steps if step.placement == "cpu"] == ["Mul"]
    assert pasted == clean


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_any_encoding(tmp_path, encoding):
    (tmp_path / "log.txt").write_text("Voil\u00e0 le journal\n" + synthetic.TIDL_10, encoding)
    assert read_logs([tmp_path / "log.txt"]).build.version == "10_01_04_00"


@given(st.lists(st.lists(st.integers(0, 999), min_size=1, max_size=9), max_size=5))
def test_allowed_nodes_read_back(groups):
    numbers = [len(groups), *(number for group in groups for number in (len(group), *group))]
    assert artifacts.read_allowed_nodes("allowedNode.txt", "\n".join(map(str, numbers))) == groups


def test_a_list_of_allowed_nodes_that_is_cut_off_is_refused():
    with pytest.raises(InputError, match="does not hold"):
        artifacts.read_allowed_nodes("allowedNode.txt", "1\n3\n0\n1")


@given(st.dictionaries(st.integers(0, 99), st.integers(1, 10**9), min_size=1), st.permutations(range(3)))
def test_cycles_are_read_by_their_header(cycles, order):
    rows = [("Layer", "Layer Cycles", "kernelOnlyCycles"), *((layer, count, 1) for layer, count in cycles.items())]
    text = "\n".join(",".join(f"{row[at]:>18}" for at in order) for row in rows) + "\n Sum of Layer Cycles 5"
    assert {layer: step.cycles for layer, step in read_timings(text).items()} == cycles


@pytest.mark.parametrize(
    ("cycles", "estimate", "separator"),
    [
        ("104329", "1234.5", "\t"),
        ('"104,329"', '"1,234.5"', ","),
        ("104.329", "1.234,5", ";"),
        ("104 329", "1234,5", ";"),
        ("1.04329E+05", "1.2345E+03", ","),
    ],
)
def test_timings_that_went_through_a_spreadsheet(cycles, estimate, separator):
    assert read_timings(f"Layer{separator}Layer Cycles\n7{separator}{cycles}")[7].cycles == 104329
    assert read_timings(f"lyrNum{separator}procTime(us)\n7.0{separator}{estimate}")[7].milliseconds == 1.2345


@pytest.mark.parametrize(("cycles", "platform"), [(0, "emulator"), (815, "board")])
def test_only_a_board_counts_cycles(cycles, platform):
    log = f"TIDL Process with REF_ONLY FLOW\nNetwork Cycles {cycles}\nLayer, Layer Cycles\n1, {cycles}\n"
    assert tidl_reports.read_file("log", log).build.platform == platform


@pytest.mark.parametrize("log", LOGS, ids=range(len(LOGS)))
@given(
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 30), st.text('0199 |-:,"{[\n\u0663e.', max_size=12)), max_size=4)
)
def test_a_damaged_log_is_read_or_refused_in_a_line(log, edits):
    for where, length, inserted in edits:
        at = int(where * len(log))
        log = log[:at] + inserted + log[at + length :]
    with suppress(InputError):
        if one := st_reports.read_file("log", log):
            reading = st_reports.combine([one], None, None)
        else:
            reading = tidl_reports.combine([one] if (one := tidl_reports.read_file("log", log)) else [])
        located = reading.locate(GATED, {})
        assert located.nodes.keys() <= {"first", "gate", "last"}
        assert msgspec.json.encode(reading.build)


GATED = synthetic.gated()


@pytest.mark.parametrize(
    "unit", ["a", "1 ", "- ", "| ", "epoch 1 ", " -m ", "> ", "Layer 1 -- ", "WARNING: ", "0\n", "1 a "]
)
def test_no_pattern_is_slow_on_repetitive_text(unit):
    start = time.process_time()
    for reports in (st_reports, tidl_reports):
        reports.read_file("log", unit * (100_000 // len(unit)))
    assert time.process_time() - start < 5  # a quadratic pattern takes minutes


def test_the_last_build_of_a_log_counts():
    failed = "E103(CliRuntimeError): total bytes left unallocated=64\n"
    log = failed + synthetic.epoch_table([("SW", "Conv")]) + synthetic.epoch_table(["HW"])
    build = st_reports.read_file("log", log).build
    assert ([step.placement for step in build.steps], build.messages) == (["npu"], [])
    assert st_reports.read_file("log", log + failed).build.messages[0].id == "st-log-out-of-memory"


def test_verdicts_that_inference_repeats_count_once():
    steps = tidl_reports.read_file("log", synthetic.TIDL_9 * 2).build.steps
    assert sorted(step.op for step in steps) == ["Mul", "Relu", "Relu"]


@pytest.mark.parametrize(
    ("vendor", "line", "expected", "subjects"),
    [
        (
            "tidl",
            "SUGGESTION: [TIDL_ResizeLayer] Resize0 Resize Layer with non-symmetric resize ratio across width and "
            "height is not optimal.",
            "tidl-log-resize-unequal",
            ["Resize0"],
        ),
        ("tidl", "SUGGESTION: [TIDL_Deconv2DLayer] up 16 bits is not optimal", "tidl-log-slow-layer", ["up"]),
        (
            "tidl",
            "[C7x_1 ] 92.1 s: Output Transpose is not supported on this device..",
            "tidl-log-output-transpose",
            [],
        ),
        ("tidl", "ERROR: [TIDL_PoolingLayer] pool kernel is odd", "tidl-log-error", ["pool"]),
        ("tidl", "0.8s: VX_ZONE_ERROR:Enabled", None, None),
        ("tidl", "** 1 WARNINGS 0 ERRORS **", None, None),
        ("stedgeai", "NOT IMPLEMENTED: Unsupported layer types: TopK, stopping.", "st-log-unsupported-layer", ["TopK"]),
        ("stedgeai", "TOOL ERROR: list index out of range", "st-log-gemm-addend", []),
        ("stedgeai", "E999(NewError): never seen", "st-log-error", []),
        ("stedgeai", "rmse : Root Mean Squared Error", None, None),
    ],
)
def test_messages(vendor, line, expected, subjects):
    found = [(message.id, message.subjects) for message in find_messages(line, VENDORS[vendor])]
    assert found == ([(expected, subjects)] if expected else [])
