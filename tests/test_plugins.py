"""Installs the plug-in of docs/vendors.md with pip and uses it, and holds the vendors out of the shared source."""

import ast
import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import onnx
import pytest

from npufit.rules import catalog
from tests.support import model
from tests.toolchains import synthetic
from tests.toolchains.standins import install

ROOT = Path(__file__).parents[1]
MANUAL = (ROOT / "docs/vendors.md").read_text("utf-8")
FILES = dict(re.findall(r"```\w+\n# (\S+)\n(.*?)```", MANUAL, re.DOTALL))
MODEL = """(float[1,4,8,8] x) => (float[1,4,8,8] y) {
    [first] positive = Relu(x) [middle] negative = Sub(x, positive) [last] y = LeakyRelu<alpha = 0.5>(negative)
}"""
ACMEC = """
import sys
import onnx

model = onnx.load(sys.argv[1])
print("ACME 1.0")
for node in model.graph.node:
    print("npu" if node.op_type in ("Add", "LeakyRelu", "Max", "Mul", "Relu") else "cpu", node.op_type, node.name)
    if node.op_type == "LeakyRelu":
        node.op_type = "Relu"
        del node.attribute[:]
if sys.argv[2:]:
    import numpy as np
    from onnx.reference import ReferenceEvaluator

    results = ReferenceEvaluator(model).run(None, dict(np.load(sys.argv[2])))
    np.savez(sys.argv[3], **{output.name: result for output, result in zip(model.graph.output, results)})
print("done")
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The folder into which pip has installed the manual's package. Its wheel is packed here, to stay offline."""
    folder, project = tmp_path_factory.mktemp("plugin"), tomllib.loads(FILES["pyproject.toml"])["project"]
    stem = f"{project['name'].replace('-', '_')}-{project['version']}"
    ((group, points),) = project["entry-points"].items()
    metadata = {
        "METADATA": f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in points.items()),
        "RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for name, text in FILES.items():
            if name.startswith("npufit_acme/"):
                wheel.writestr(name, text)
        for name, text in metadata.items():
            wheel.writestr(f"{stem}.dist-info/{name}", text)
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--disable-pip-version-check", "--no-compile"]
    subprocess.run([*pip, "--target", folder / "site", wheel.filename], check=True, capture_output=True)
    return folder / "site"


@pytest.fixture
def site(installed, tmp_path):
    """A copy of it, which a test may damage."""
    return Path(shutil.copytree(installed, tmp_path / "site"))


@pytest.fixture
def npufit(site, tmp_path):
    onnx.save(onnx.shape_inference.infer_shapes(model(MODEL)), tmp_path / "model.onnx")
    (tmp_path / "build.log").write_text(FILES["build.log"], "utf-8")
    install(tmp_path / "bin/acmec", f"#!{sys.executable}\n{ACMEC}")
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (site, ROOT / "src"))),
        "PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "NPUFIT_DEBUG": "",
    }

    def run(line):
        command = [sys.executable, "-m", "npufit", *shlex.split(line)]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)

    return run


def operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.skipif(os.name != "posix", reason="the stand-in compiler is a script")
def test_the_manuals_commands(npufit, tmp_path):
    commands = re.findall(r"^\$ npufit (.*)\n((?:[^$`].*\n)*)", MANUAL, re.MULTILINE)
    assert len(commands) == 8
    for line, shown in commands:
        result = npufit(line)
        assert result.returncode == line.startswith("check model.onnx"), (line, result.stdout, result.stderr)
        assert [one for one in shown.splitlines() if one not in " ".join(result.stdout.split())] == [], result.stdout
    assert operators(tmp_path / "fixed.onnx") & {"Sub", "LeakyRelu"} == {"LeakyRelu"}
    assert not operators(tmp_path / "cured.onnx") & {"Sub", "LeakyRelu"}


@pytest.mark.parametrize("source", ["--log build.log", "--run"])
def test_the_plugins_word_is_confirmed(npufit, source):
    nodes = json.loads(npufit(f"check model.onnx -t acme1 {source} --json").stdout)["nodes"]
    assert {node["name"]: node["confirmed"] for node in nodes} == {"first": "npu", "middle": "cpu", "last": "npu"}


def test_a_log_of_another_model_is_refused(npufit, tmp_path):
    (tmp_path / "build.log").write_text("ACME 1.0\nnpu Relu other\ndone\n", "utf-8")
    result = npufit("check model.onnx -t acme1 --log build.log")
    assert (result.returncode, "another model" in result.stderr) == (2, True)


def test_rules_alone_are_enough(npufit, site):
    (site / "npufit_acme/__init__.py").write_text("from npufit.plugins import Vendor\nvendor = Vendor(__file__)")
    assert npufit("explain acme-concat-wipes-out-input").returncode == 0  # one of those that hold on any chip
    result = npufit("check model.onnx -t acme1 --run")
    assert (result.returncode, "--runner" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("file", "text", "line"),
    [
        ("__init__.py", "import acme_sdk", "targets"),
        ("__init__.py", "vendor = 1", "targets"),
        ("__init__.py", "from npufit.plugins import Vendor\nvendor = Vendor('elsewhere/acme/x.py')", "targets"),
        ("rules/acme/family.toml", "title = ", "targets"),
        ("rules/acme/family.toml", FILES["npufit_acme/rules/acme/family.toml"].replace("acme1", "tda4vm"), "targets"),
        ("rules/acme/operators.toml", "[[rule]]", "check model.onnx -t sm8650 --accept tidl-conv-kernel"),
        ("tools.py", "def read_log(name, text): return 1 / 0", "check --log logs"),
    ],
)
def test_a_broken_plugin_is_named_once_and_stops_nothing(npufit, site, tmp_path, file, text, line):
    (site / "npufit_acme" / file).write_text(text, "utf-8")
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/build.txt").write_text(synthetic.epoch_table(["HW"]), "utf-8")
    (tmp_path / "logs/notes.txt").write_text("of no tool", "utf-8")
    result = npufit(line)
    (warning,) = result.stderr.splitlines()
    assert re.match(r"Warning: the plug-in \w*acme is broken", warning)
    assert result.returncode == 0


def test_a_built_in_chip_does_not_look_for_plugins(npufit, site):
    (site / "npufit_acme/__init__.py").write_text("import acme_sdk", "utf-8")
    result = npufit("check model.onnx -t tda4vm")
    assert (result.stderr, "tda4vm" in result.stdout) == ("", True)


def test_the_imports_that_the_manual_promises_exist():
    promised = re.findall(r"^\| `(npufit[\w.]+)` \| (.*) \|$", MANUAL, re.MULTILINE)
    allowed = {(module, name) for module, names in promised for name in re.findall(r"\w+", names)}
    assert [one for one in allowed if not hasattr(importlib.import_module(one[0]), one[1])] == []
    used = re.findall(r"^from (npufit\.[\w.]+) import (.*)$", MANUAL, re.MULTILINE)
    assert {(module, name) for module, names in used for name in names.split(", ")} <= allowed


def test_no_vendor_or_chip_is_named_in_the_shared_source():
    """Comments and docstrings may cite a chip as a reason. Help texts and examples must name some."""
    words = {"ti", "qualcomm", "acuity", "verisilicon", "stm32", "tda4", "nb"}
    for name, family, vendor in catalog.entries():
        words |= {name, vendor.folder.name, *(one for chip in family.device for one in (chip.name, *chip.aliases))}
    named = re.compile(rf"(?<![A-Za-z0-9])(ST|(?i:{'|'.join(map(re.escape, words))}))(?![a-z]|(?<=[A-Z])[A-Z])")
    package, found = ROOT / "src/npufit", []
    for path in package.rglob("*.py*"):
        if path.suffix == ".pyc" or path.relative_to(package).parts[0] in ("vendors", "examples"):
            continue
        tree = ast.parse(re.sub(r"\$(?=facts|piece|device)", "", path.read_text("utf-8")))
        exempt = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        exempt |= {node.value for node in ast.walk(tree) if isinstance(node, ast.keyword) and node.arg == "help"}
        for node in ast.walk(tree):
            if not (isinstance(node, ast.Constant) and node in exempt):
                texts = (value for _, value in ast.iter_fields(node) if isinstance(value, str))
                found += [f"{path.name}: {text[:80]}" for text in texts if named.search(text)]
    assert found == []
