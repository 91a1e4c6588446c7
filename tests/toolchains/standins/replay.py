"""Stands in for `stedgeai` and ST's loader. It records its call, and replays the files in $REPLAY/<stage>.

What it refuses follows ST's pages and the loader's source.
"""

import json
import os
import shutil
import sys
from pathlib import Path

replay, arguments = Path(os.environ["REPLAY"]), sys.argv[1:]
options = dict(zip(arguments, arguments[1:]))  # noqa: RUF007
stage = arguments[0] if Path(sys.argv[0]).name == "stedgeai" else Path(sys.argv[0]).stem
with (replay / "calls.jsonl").open("a") as calls:
    print(json.dumps({"stage": stage, "arguments": arguments}), file=calls)
if not all(Path(options[key]).is_file() for key in ("-m", "-vi", "-nf") if key in options):
    sys.exit("error: a file is missing")
if stage == "validate" and (options.get("--mode") != "target" or "-d" not in options):
    sys.exit("error: only a board runs the model")
if stage == "analyze" and options["--target"] == "stm32mp25":
    sys.exit("error: this target has no such command")
if Path("model.onnx").exists():
    shutil.copytree(Path.cwd(), replay / f"seen-{stage}", dirs_exist_ok=True)
if (replay / stage).is_dir():
    shutil.copytree(replay / stage, options.get("--output", "."), dirs_exist_ok=True, copy_function=shutil.copyfile)
if (log := replay / f"{stage}.log").exists():
    sys.stdout.buffer.write(log.read_bytes())
status = replay / f"{stage}.status"
sys.exit(int(status.read_text()) if status.exists() else 0)
