"""Runs the worked examples of docs/rules.md."""

import re
import shlex
import shutil
from pathlib import Path

import onnx
import pytest

from npufit.plugins import Vendor
from npufit.rules import catalog
from npufit.vendors import tidl
from tests.support import model, run_cli

MANUAL = (Path(__file__).parents[2] / "docs/rules.md").read_text(encoding="utf-8")
EXAMPLES = {section.partition("\n")[0]: section for section in MANUAL.split("\n## ") if "```console" in section}
GATE = model(
    """(float[1,8,24,40] x) => (float[1,8,24,40] y) {
        stem = Conv(x, w) mean = GlobalAveragePool(stem) gate = Sigmoid(mean) gated = Mul(stem, gate) y = Conv(gated, w)
    }""",
    11,
    w=(8, 8, 1, 1),
)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A folder with a copy of the rule data, which the examples may change."""
    folder = shutil.copytree(tidl.vendor.folder, tmp_path / "src/npufit/vendors/tidl")
    copy = Vendor(str(folder / "__init__.py"))
    monkeypatch.setattr(catalog, "vendors", lambda: [copy])
    monkeypatch.setattr(catalog, "entry", catalog.entry.__wrapped__)
    monkeypatch.setattr(catalog, "built_in_rules", catalog.built_in_rules.__wrapped__)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("title", ["Add a rule", "Patterns", "Add an SDK"])
def test_example(checkout, title):
    onnx.save(onnx.shape_inference.infer_shapes(GATE), "tda4vh_gate.onnx")
    for name, text in re.findall(r"```toml\n# (?:append to )?(\S+)\n(.*?)```", EXAMPLES[title], re.DOTALL):
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        with (checkout / name).open("a", encoding="utf-8") as stream:
            stream.write(f"\n{text}")
    commands = re.findall(r"^\$ npufit (.*)\n((?:[^$`].*\n)+)", EXAMPLES[title], re.MULTILINE)
    assert commands
    for arguments, expected in commands:
        printed = run_cli(*shlex.split(arguments)).stdout.splitlines()
        assert [line for line in expected.splitlines() if line not in printed] == []
