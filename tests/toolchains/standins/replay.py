"""Stands in for a vendor's program. It records its call, and replays the files in $REPLAY/<stage>."""

import json
import os
import shutil
import sys
from pathlib import Path

replay, arguments = Path(os.environ["REPLAY"]), sys.argv[1:]
stage = arguments[0] if Path(sys.argv[0]).name == "stedgeai" else Path(sys.argv[0]).stem
with (replay / "calls.jsonl").open("a") as calls:
    print(json.dumps({"stage": stage, "arguments": arguments}), file=calls)
if Path("model.onnx").exists():
    shutil.copytree(Path.cwd(), replay / f"seen-{stage}", dirs_exist_ok=True)
if (replay / stage).is_dir():
    destination = arguments[arguments.index("--output") + 1] if "--output" in arguments else "."
    shutil.copytree(replay / stage, destination, dirs_exist_ok=True, copy_function=shutil.copyfile)
if (log := replay / f"{stage}.log").exists():
    sys.stdout.buffer.write(log.read_bytes())
status = replay / f"{stage}.status"
sys.exit(int(status.read_text()) if status.exists() else 0)
