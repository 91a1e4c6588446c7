"""Programs that stand in for the vendors' tools, none of which can be installed for a test."""

import json
import shutil
import sys
from pathlib import Path

from tests.toolchains import synthetic

HERE = Path(__file__).parent


class Replay:
    """The folder that tells the stand-ins what to print and write, and in which they record their calls."""

    def __init__(self, tmp_path, monkeypatch):
        self.folder = tmp_path / "replay"
        self.folder.mkdir()
        self.monkeypatch = monkeypatch
        monkeypatch.setenv("REPLAY", str(self.folder))
        for name in ("NPUFIT_ACUITY", "NPUFIT_TIDL_PYTHON", "STEDGEAI_CORE_DIR", "TIDL_TOOLS_PATH"):
            monkeypatch.delenv(name, raising=False)

    def add(self, name, content):
        """Text, bytes, or a file to copy."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            shutil.copyfile(content, path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def install_tidl(self):
        """TI's tools and ONNX Runtime, with what they print and write for `synthetic.GATED`."""
        tools = self.add("tools/tidl_model_import_onnx.so", "").parent
        for name in ("tidl_model_import.out", "PC_dsp_test_dl_algo.out"):
            install(tools / name, f"#!{sys.executable}\n{(HERE / 'tidl_rt.py').read_text()}")
        self.monkeypatch.setenv("TIDL_TOOLS_PATH", str(tools))
        self.monkeypatch.setenv("NPUFIT_TIDL_PYTHON", sys.executable)
        self.monkeypatch.setenv("PYTHONPATH", str(HERE))
        self.monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
        self.add("compile.log", synthetic.TIDL_10)
        for name, text in synthetic.TIDL_ARTIFACTS.items():
            self.add(f"artifacts/{name}", text)
        return self

    @property
    def calls(self):
        return [json.loads(line) for line in (self.folder / "calls.jsonl").read_text().splitlines()]


def install(path, text=None):
    """An executable at `path`: the replaying stand-in, unless `text` is given."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text or f"#!{sys.executable} -S\n{(HERE / 'replay.py').read_text()}")
    path.chmod(0o755)
    return path
