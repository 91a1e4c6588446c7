"""Programs that stand in for the vendors' tools, none of which can be installed for a test."""

import json
import shutil
import sys
from pathlib import Path

HERE = Path(__file__).parent


class Replay:
    """The folder that tells the stand-ins what to print and write, and in which they record their calls."""

    def __init__(self, tmp_path, monkeypatch):
        self.folder = tmp_path / "replay"
        self.folder.mkdir()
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

    @property
    def calls(self):
        return [json.loads(line) for line in (self.folder / "calls.jsonl").read_text().splitlines()]


def install(path, text=None):
    """An executable at `path`: the replaying stand-in, unless `text` is given."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text or f"#!{sys.executable} -S\n{(HERE / 'replay.py').read_text()}")
    path.chmod(0o755)
    return path
