"""Stands in for TI's TFLite runtime. It computes with LiteRT, and replays the files in $REPLAY."""

import json
import os
import shutil
from pathlib import Path

from ai_edge_litert import interpreter

REPLAY = Path(os.environ["REPLAY"])


def load_delegate(library, options):
    is_compiler = library.endswith("tidl_model_import_tflite.so")
    if is_compiler and not Path(library).exists():
        raise OSError(f"{library}: cannot open shared object file")
    with (REPLAY / "calls.jsonl").open("a") as calls:
        print(json.dumps({"library": Path(library).name, **options}), file=calls)
    if is_compiler:
        shutil.copytree(REPLAY / "artifacts", options["artifacts_folder"], dirs_exist_ok=True)
        print((REPLAY / "compile.log").read_text())


def Interpreter(model_path, experimental_delegates):
    return interpreter.Interpreter(model_path)
