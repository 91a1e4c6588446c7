"""Quantises every model of a folder for a target, and prints a Markdown table of what is predicted to run whole.

python benchmarks/quantize_models.py FOLDER [TARGET [NAME ...]]

Input shapes come from FOLDER/MANIFEST.tsv where there is one. Samples come from MODEL.npz beside a model, and are
random otherwise. The ratio of signal to noise then says little of real data.
"""

import csv
import re
import sys
import time
from collections import Counter
from pathlib import Path

from npufit.check.result import CheckResult
from npufit.api.quantizing import fit
from npufit.errors import InputError
from npufit.graph import load
from npufit.numerics.inputs import read_inputs
from npufit.quantize.workflow import quantize
from npufit.targets.target import resolve


def shapes_in(folder: Path) -> dict[str, dict[str, list[int]]]:
    manifest = folder / "MANIFEST.tsv"
    rows = csv.DictReader(manifest.read_text().splitlines(), delimiter="\t") if manifest.exists() else ()
    return {
        row["file"]: {
            name: list(map(int, sizes.split(",")))
            for name, sizes in re.findall(r"([^ ;]+)\[([\d,]+)\]", row["shapes_to_test"])
        }
        for row in rows
    }


def what_is_left(result: CheckResult) -> str:
    troubled = (
        node.op
        for node in result.nodes
        if not node.wrapper and (node.placement in ("cpu", "unknown") or any(one.fails for one in node.findings))
    )
    return ", ".join(f"{number} {op}" for op, number in Counter(troubled).most_common(4))


def main(folder: Path, target: str = "stm32n6", *names: str) -> None:
    shapes = shapes_in(folder)
    print("| Model | Whole | Left | SNR of the worst output | CPU seconds |\n|---|---|---|---|---|")
    for path in sorted(folder.glob("*.onnx")):
        if names and path.stem not in names:
            continue
        start, data = time.process_time(), path.with_suffix(".npz")
        try:
            graph = load(path, shapes.get(path.name))
            samples = read_inputs(graph, [str(data)]) if data.exists() else None
            _, result = quantize(graph, resolve(target), samples, fit=fit)
        except InputError as error:
            print(f"| {path.stem} | refused | {error} | | |", flush=True)
            continue
        ratios = [loss.snr_db for loss in result.loss if loss.snr_db is not None]
        cells = (
            path.stem,
            "yes" if result.after.whole and result.after.ok else "no",
            what_is_left(result.after),
            f"{min(ratios):.0f} dB" if ratios else "no error",
            f"{time.process_time() - start:.1f}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
