"""Sets up .venv on first use, then: `python3 dev.py demo` runs an example, `python3 dev.py test` runs every check."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
BIN = ROOT / ".venv" / ("Scripts" if os.name == "nt" else "bin")


def run(program: str, *arguments: str, expect: int = 0) -> None:
    sys.stderr.write(f"\n$ {program} {' '.join(arguments)}\n")
    path = f"{BIN}{os.pathsep}{os.environ.get('PATH', '')}"
    status = subprocess.run([BIN / program, *arguments], cwd=ROOT, env={**os.environ, "PATH": path}).returncode
    if status != expect:
        sys.exit(status or 1)


def install(extras: str) -> None:
    if not BIN.exists():
        venv.create(BIN.parent, with_pip=True)
    run("python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--editable", f".{extras}")


def demo() -> None:
    install("")
    target = ("-t", "tda4vh", "--sdk", "9.2")
    run("npufit", "example", "tda4vh_gate")
    run("npufit", "check", "tda4vh_gate.onnx", *target, expect=1)
    run("npufit", "fix", "tda4vh_gate.onnx", *target, "-o", "tda4vh_gate_fixed.onnx")


def test() -> None:
    install("[dev,tflite]" if sys.platform == "darwin" else "[dev,qnn,tflite]")  # Qualcomm has no macOS build
    run("ruff", "check", ".")
    run("ruff", "format", "--check", ".")
    run("mypy")
    run("lint-imports")
    run("pytest", "-q", "-n", "auto", "-rs", "--audit")


if __name__ == "__main__":
    tasks = {"demo": demo, "test": test}
    if len(sys.argv) != 2 or sys.argv[1] not in tasks:
        sys.exit(__doc__)
    tasks[sys.argv[1]]()
