"""A partial log is never a pass. The logs are synthetic."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.api.checking import read_alone
from npufit.confirmation.logged import confirm_by_log, target_of
from npufit.errors import InputError
from npufit.graph import save
from npufit.toolchain.logs import read_logs
from npufit.vendors.stedgeai.validation import read_validation
from tests.support import run_cli
from tests.toolchains import synthetic

GATED = synthetic.gated()


def st_console(epochs, version, cosines=()):
    """`generate`, and then `validate` of as many outputs as there are cosines."""
    banner, _, table = synthetic.epoch_table(epochs, version).partition("\n")
    text = f"{banner}\n >>>> EXECUTING NEURAL ART COMPILER\n{table}elapsed time (generate): 4.1s\n"
    if cosines:
        text += f"{banner}\nSetting validation data...\nO[1/{len(cosines)}] 'y'\nn_nodes : {len(epochs)}\n"
        text += synthetic.timings([("" if one == "HW" else one[0], 1) for one in epochs])
        text += "m_outputs_1: (1, 4)/int8\nc_outputs_1: (1, 4)/int8\nEvaluation report (summary)\n"
        text += "".join(f"X-cross #{at} n.a. 1 1 0.01 0 1 0.9 {cos} 'y'\n" for at, cos in enumerate(cosines, 1))
    return text


def tidl_9(on_cpu):
    check = "** ALL MODEL CHECK PASSED **\n"
    return (
        "Supported TIDL layer type --- Relu -- first\nSupported TIDL layer type --- Mul -- gate\n"
        + ("Unsupported (TIDL check) TIDL layer type --- Relu\n" if on_cpu else "")
        + "Preliminary subgraphs created = 1\n"
        f"Final number of subgraphs created are : 1, - Offloaded Nodes - {3 - on_cpu}, Total Nodes - 3\n"
        f"*** Frame index 1 : Running float import ***\n{check}"
        f"*** Frame index 1 : Running fixed point mode for calibration ***\n{check}"
    )


def tidl_11(ending):
    return (
        "=== [Model Compilation Started] ===\n| TIDL Tools Version | 11_00_00_00 |\n=== [Parsing Started] ===\n"
        "--- Subgraph Information Summary ---\n| C7x | 3 | 1 |\n| CPU | 0 | x |\n=== [Parsing Completed] ===\n"
        f"=== [Optimization for subgraph_0 Started] ===\n=== [Optimization for subgraph_0 Completed] ===\n{ending}\n"
    )


COMPILED = "=== Subgraph Compiled Successfully ==="
EPOCHS = st.lists(st.sampled_from(["HW", ("SW", "Mul"), ("Hybrid", "Concat")]), min_size=1, max_size=4)
COSINES = st.lists(st.sampled_from([0.999, 0.1]), max_size=3)
LOGS = st.one_of(
    st.builds(st_console, EPOCHS, st.sampled_from(["2.2.0-20266", "4.0.1-20581"]), COSINES),
    st.builds(tidl_9, st.integers(0, 1)),
    st.builds(tidl_11, st.sampled_from([COMPILED, "[TIDL Import]  FATAL ERROR: Memory planning failed"])),
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("cut") / "log.txt"

    def results(text):
        """Without the model and with it, or nothing when the log is refused."""
        path.write_text(text)
        try:
            reading = read_logs([path])
            return [
                read_alone(target_of(reading), reading),
                confirm_by_log(GATED, target_of(reading), read_logs([path])),
            ]
        except InputError:
            return []

    return results


def fails(result):
    return any(one.fails for holder in (result, *result.nodes) for one in holder.findings)


@given(LOGS, st.data())
def test_a_cut_log_never_passes_or_claims_more(read, log, data):
    lines = log.splitlines(keepends=True)
    start = data.draw(st.integers(1, len(lines) - 1))
    end = data.draw(st.integers(start + 1, len(lines)))
    marker = data.draw(st.sampled_from(["...\n", "[...]\n", "\u2026\n", "<snip>\n", "[... 9 bytes left out ...]\n"]))
    is_between_commands = "elapsed time" in lines[start - 1]
    alone, with_model = read(log)
    assert alone.toolchain.gap is None
    elided = "".join([*lines[:start], marker, *lines[end:]])
    for cut in (elided, *(() if is_between_commands else ["".join(lines[:start])])):
        for result in read(cut):
            assert fails(result)
            assert not result.whole
            assert result.toolchain.gap or result.toolchain.shows_crash
            for seen, real in zip(result.nodes, with_model.nodes):
                assert seen.confirmed != "npu" or real.confirmed == "npu"


@given(st.lists(st.sampled_from(["HW", ("SW", "QuantizeLinear")]), min_size=2, max_size=6), st.data())
def test_a_row_that_is_missing_without_a_mark_is_noticed(read, epochs, data):
    lines = st_console(epochs, "4.0.1-20581", [0.999, 0.999]).splitlines(keepends=True)
    rows = [at for at, line in enumerate(lines) if any(word in line for word in ("| epoch_", "EpochBlock", "X-cross"))]
    assert not fails(read("".join(lines))[0])
    del lines[data.draw(st.sampled_from(rows))]
    assert all(result.toolchain.gap.kind == "rows" and fails(result) for result in read("".join(lines)))


def check(tmp_path, files, *options):
    for name, text in files.items():
        (tmp_path / "logs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "logs" / name).write_text(text)
    return run_cli("check", "--log", tmp_path / "logs", *options)


GRAPHVIZ = synthetic.TIDL_ARTIFACTS["tempDir/graphvizInfo.txt"]
NET_LOG = "Num of Layer Detected : 3\n0|TIDL_DataLayer |x |\n1|TIDL_ReLULayer |a |\n"


@pytest.mark.parametrize(
    "files",
    [
        {"log.txt": "ST Edge AI Core v3.0.0-20426\n0 x () [b:1,c:4]\n"},
        {"log.txt": "| epoch_3 | HW | |\n| epoch_4 | HW | |\nelapsed time (generate): 4.1s\n"},
        {"log.txt": "X-cross #2 n.a. 1 1 0.01 0 1 0.9 0.999 'y'\n"},
        {"log.txt": st_console(["HW"], "2.2.0-20266") + "ST Edge AI Core v2.2.0-20266\n"},
        {"log.txt": COMPILED},
        {"log.txt": tidl_11(COMPILED) + tidl_11("")},
        {"allowedNode.txt": "1\n3\n0\n1\n"},
        {"allowedNode.txt": "1\n3\n0\n1\n1"},
        {"allowedNode.txt": "1\n2\n0\n1\n", "onnxrtMetaData.txt": "numGraphNodes=1"},
        {"allowedNode.txt": "1\n1\n0\n", "graphvizInfo.txt": GRAPHVIZ.partition("\n1 gate")[0]},
        {"net.bin_netLog.txt": NET_LOG},
        {"net.bin.layer_info.txt": "2 2 a\n3 3 y\n"},
    ],
    ids=range(12),
)
def test_a_partial_log_with_nothing_to_tell_is_refused(tmp_path, files):
    save(GATED, tmp_path / "model.onnx")
    for model in ([], [tmp_path / "model.onnx"]):
        ran = check(tmp_path, files, *model)
        assert (ran.exit_code, ran.stdout, "cut short" in ran.stderr) == (2, "", True)


def test_a_partial_log_still_tells_its_fallback(tmp_path):
    files = {"log.txt": synthetic.TIDL_10.partition("Parsing Completed")[0]}
    ran = check(tmp_path, files)
    assert (ran.exit_code, "partial" in ran.stdout, "Not this one" in ran.stdout) == (1, True, True)
    assert json.loads(check(tmp_path, files, "--json").stdout)["toolchain"]["gap"]["kind"] == "end"


@pytest.mark.parametrize(
    ("log", "options"),
    [
        ("SUGGESTION: [TIDL_Deconv2DLayer] up 16 bits is not optimal", []),
        ("Layer, Layer Cycles\n1, 20\n3, 30\n Sum of Layer Cycles 70\n", []),
        (synthetic.TIDL_10.partition("Parsing Completed")[0], ["--fail-on", "crash"]),
    ],
    ids=["a suspicion", "times", "another kind"],
)
def test_a_partial_log_that_is_read_never_passes(tmp_path, log, options):
    ran = check(tmp_path, {"log.txt": log}, *options)
    assert (ran.exit_code, "partial" in ran.stdout) == (1, True)


@pytest.mark.parametrize(
    "log",
    [
        synthetic.epoch_table(["HW", "EC"]).partition("\n")[2],
        "ST Edge AI Core v2.2.0-20266\nModel successfully compiled to NBG: model.nb",
        "libtidl_onnxrt_EP loaded 0x1\n" + tidl_9(0).partition("***")[0],
        "[TIDL Import] WARNING: tensor_bits = 32\n" + tidl_11(""),
        f"[Model Compilation Started]\n| TIDL Tools Version | 11_02_04_00 |\n[Optimization started]\n{COMPILED}",
        "Layer, Layer Cycles\n1, 20\n3, 30\n Sum of Layer Cycles 50\n",
    ],
    ids=["a whole table", "the MP2", "inference", "float", "the importer", "times"],
)
def test_a_log_that_is_short_but_whole_passes(tmp_path, log):
    ran = check(tmp_path, {"log.txt": log}, "--json")
    assert (ran.exit_code, json.loads(ran.stdout)["toolchain"].get("gap")) == (0, None)


def test_a_csv_of_outputs_that_is_cut_short_is_refused(tmp_path):
    path = tmp_path / "network_val_c_outputs_1.csv"
    path.write_text("# c-model predictions - 3/10\n# (10, 2)/float32\n1,2\n3,4\n")
    with pytest.raises(InputError, match="holds 2 of 3 samples"):
        read_validation(path)
