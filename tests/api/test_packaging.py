import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[2]
# These are imported only inside a vendor's own environment.
VENDORS = {"acuitylib", "rknn", "tflite_runtime"}
EXTRAS = {"onnxruntime_qnn": "qnn", "ai_edge_litert": "tflite", "flatbuffers": "tflite"}


def imported():
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_the_declared_dependencies_are_those_that_are_imported():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    declared = {re.match(r"[\w-]+", entry)[0] for entry in project["dependencies"]}
    owners = packages_distributions()
    modules = set(imported()) - {"npufit", *sys.stdlib_module_names, *VENDORS, *EXTRAS}
    assert {owners.get(module, [module])[0].lower().replace("_", "-") for module in modules} == declared
    for module, extra in EXTRAS.items():
        assert any(entry.startswith(module.replace("_", "-")) for entry in project["optional-dependencies"][extra])
