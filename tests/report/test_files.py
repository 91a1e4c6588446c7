"""--html and the exports as files."""

import base64
import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from npufit.report.html.paths import path_hider
from tests.report.cases import GATE, GATE_RULE, example, faulty_node, saved, traced
from tests.simulation.device import RUNNER
from tests.support import SHARED, graph, model, needs_shared, run_cli


def test_html_goes_with_json_and_replaces_an_earlier_page(tmp_path):
    plain = run_cli("check", saved(tmp_path), *GATE, "--json")
    for _ in range(2):
        both = run_cli("check", saved(tmp_path), *GATE, "--json", "--html", tmp_path / "report")
        assert (both.exit_code, both.stdout) == (1, plain.stdout)
    assert GATE_RULE in (tmp_path / "report").read_text("utf-8")


@pytest.mark.parametrize("page", ["tda4vh_gate.onnx", "link.html", "out.onnx", "notes.txt", "missing/r.html", "."])
def test_a_bad_path_is_refused_before_anything_is_written(tmp_path, page):
    (tmp_path / "link.html").symlink_to(path := saved(tmp_path))
    (tmp_path / "notes.txt").write_text("mine")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    done = run_cli("fix", path, *GATE, "-o", tmp_path / "out.onnx", "--html", tmp_path / page)
    assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_vendors_page_among_the_logs_is_left_alone(tmp_path):
    (tmp_path / "net.bin.html").write_text("<html>")
    done = run_cli("check", "--log", tmp_path, "--html", tmp_path / "net.bin.html")
    assert done.exit_code == 2 and "left alone" in done.stderr


def test_pages_hold_no_weights_and_no_local_paths(tmp_path):
    folder = tmp_path / "secret project"
    folder.mkdir()
    weight = np.full((4, 4, 1, 1), 0.123456, np.float32)
    text = "(float[1,4,8,8] x) => (float[1,4,8,8] y) { a = Conv(x, w) y = LeakyRelu<alpha=0.3>(a) }"
    onnx.save(model(text, w=weight), path := folder / "m.onnx")
    commands = [
        ("check", path, "--runner", RUNNER),
        ("check", path, "--runner", "sh -c 'echo cannot open $0 >&2; exit 1' {model} {outputs}"),
        ("check", path, "-t", "tda4vm,stm32n6"),
        ("fix", path, "-t", "tda4vm", "-o", folder / "out.onnx"),
        ("compare", *traced(folder)),
        ("probe", "--runner", RUNNER, "--op", "Abs", "--quick", "-o", folder / "p.toml"),
    ]
    for command in commands:
        assert run_cli(*command, "--html", tmp_path / "r.html").exit_code in (0, 1)
        page = (tmp_path / "r.html").read_text("utf-8")
        for secret in (
            "secret",
            "project",
            str(tmp_path.parents[2]) + "/",
            "0.1234",
            base64.b64encode(weight.tobytes()[:12]).decode(),
        ):
            assert secret not in page, command


@needs_shared
def test_a_log_without_its_model_gets_a_page(tmp_path):
    run_cli("check", "--log", SHARED / "samples/st/validate-2.2.0", "--html", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "on a board" in page and str(SHARED) not in page


def test_the_exports_carry_the_placement(tmp_path):
    proto = example()
    proto.graph.node[0].name = proto.graph.node[1].name = ""
    onnx.save(proto, path := tmp_path / "m.onnx")
    exports = ("--netron", tmp_path / "view.onnx", "--model-explorer", tmp_path / "view.json")
    for _ in range(2):
        assert run_cli("check", path, *GATE, *exports).exit_code == 1
    described = faulty_node(onnx.load(tmp_path / "view.onnx")).doc_string
    assert described.startswith("npufit: cpu\n") and GATE_RULE in described
    values = {key: one["value"] for key, one in json.loads((tmp_path / "view.json").read_text())["results"].items()}
    assert (values["node"], values["node_1"], values[faulty_node(proto).name]) == ("npu", "npu", "cpu")


@pytest.mark.parametrize("option", ["--netron", "--model-explorer"])
def test_an_export_never_replaces_another_file(tmp_path, option):
    other = saved(tmp_path, "n6_neg")
    assert run_cli("check", saved(tmp_path), *GATE, option, other).exit_code == 2
    assert onnx.load(other) == example("n6_neg")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("cannot open /home/ada/acme/net.onnx: no file", "cannot open net.onnx: no file"),
        (r"see C:\Users\ada\build.log, then retry", "see build.log, then retry"),
        ("Wrote ../acme corp/out.onnx", "Wrote out.onnx"),
        ("Put /data/Conv in the list, or end at /head/Add.", "Put /data/Conv in the list, or end at /head/Add."),
        ("https://example.com/home/page", "https://example.com/home/page"),
    ],
)
def test_folders_are_hidden_but_node_names_stay(text, shown):
    subject = graph('(float[1] x) => (y) { ["/data/Conv"] y = Relu(x) }')
    assert path_hider([Path("../acme corp/out.onnx")], [subject])(text) == shown


def test_a_forgotten_file_name_does_not_swallow_the_next_option(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = run_cli("check", saved(tmp_path), *GATE, "--html", "--json")
    assert done.exit_code == 2 and "needs a file name" in done.stderr


def test_an_example_replaces_only_an_example(tmp_path):
    path = tmp_path / "m.onnx"
    assert [run_cli("example", name, "-o", path).exit_code for name in ("n6_neg", "n6_sub")] == [0, 0]
    path.write_bytes(b"mine")
    assert run_cli("example", "n6_neg", "-o", path).exit_code == 2
    assert path.read_bytes() == b"mine"
