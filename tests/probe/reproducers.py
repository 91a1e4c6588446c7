"""The models of docs/probe.md, by the rule that each is to draw."""

import re
from pathlib import Path

_PAGE = (Path(__file__).parents[2] / "docs/probe.md").read_text()
REPRODUCERS = dict(re.findall(r"### (qnn-defect-\S+)\n.*?```onnx\n(.*?)```", _PAGE, re.DOTALL))
