"""Records the JSON and the time of `check`, `fix` and `quantize` for a folder of models, or compares two such records.

    python -m benchmarks.records write MODELS_FOLDER RECORD_FOLDER [--only PATTERN]
    python -m benchmarks.records compare OLD_RECORD NEW_RECORD

Write one record before a change to npufit and one after. A record that is there already is kept, so a run resumes.
"""

import argparse
import json
import re
import time
from collections import Counter
from pathlib import Path

import npufit
from npufit.confirmation.accuracy import list_models

TARGETS = ["tda4vm", "tda4vl", "tda4vh", "am62a", "am67a", "stm32n6", "stm32mp25", "stm32mp23", "sm8650"]
RUNS = [
    *((command, target, {}) for target in [*TARGETS, "tda4vh@9.2", "tda4vm@8.0"] for command in ("check", "fix")),
    ("fix", "stm32n6", {"precision": "int8"}),
    *(("quantize", target, {"random_inputs": True}) for target in ("stm32n6", "stm32mp25", "sm8650", "tda4vh")),
]


def write(models, record, pattern):
    record.mkdir(parents=True, exist_ok=True)
    for file, shapes in list_models(models).items():
        for command, target, options in RUNS:
            name = " ".join(filter(None, [file.replace("/", "_"), command, target, options.get("precision")]))
            path = record / f"{name}.json"
            if path.exists() or not re.search(pattern, name):
                continue
            started = time.process_time()
            try:
                result = json.loads(getattr(npufit, command)(models / file, target, shape=shapes, **options).to_json())
            except npufit.NpufitError as error:
                result = {"refused": str(error)}
            path.write_text(json.dumps({"seconds": time.process_time() - started, "result": result}, indent=1))


def key_paths(value, prefix=""):
    """The JSON's keys as paths. Keys that are data, such as rewrite ids, hold characters that a field's name cannot."""
    if isinstance(value, list):
        return set().union(*(key_paths(item, prefix) for item in value))
    fields = [key for key in value if key.isidentifier()] if isinstance(value, dict) else []
    return set().union(*({f"{prefix}.{key}"} | key_paths(value[key], f"{prefix}.{key}") for key in fields))


def figures(result):
    """What users judge a result by. Less is better in each but the last."""
    final = result.get("after") or result
    nodes = final.get("nodes", [])
    findings = [one for node in nodes for one in node["findings"] if one["evidence"] != "inferred"]
    return {
        "refused": "refused" in result,
        "faults": sum(one["kind"] in ("wrong-result", "crash") for one in findings),
        "partitions": final.get("partitions"),
        "on the CPU": sum(node["placement"] == "cpu" for node in nodes),
        "nodes": len(nodes),
        "operations": result.get("operations_after"),
        "dB": [round(one["snr_db"], 1) for one in result.get("loss", []) if one.get("snr_db") is not None],
    }


def compare(old, new):
    counts, seconds, old_keys, new_keys = Counter(), Counter(), set(), set()
    for path in sorted(old.glob("*.json")):
        if not (new / path.name).exists():
            continue
        before, after = (json.loads((folder / path.name).read_text()) for folder in (old, new))
        command = next(word for word in path.stem.split() if word in ("check", "fix", "quantize"))
        seconds.update({(command, "before"): before["seconds"], (command, "after"): after["seconds"]})
        old_keys |= key_paths(before["result"], command)
        new_keys |= key_paths(after["result"], command)
        was, now = figures(before["result"]), figures(after["result"])
        changes = [f"{name} {was[name]} -> {now[name]}" for name in was if was[name] != now[name]]
        is_same = before["result"] == after["result"]
        counts[command, "identical" if is_same else "other figures" if changes else "same figures"] += 1
        if changes:
            print(f"{path.stem}: {'; '.join(changes)}")
    print(*(f"{command}, {kind}: {count}" for (command, kind), count in sorted(counts.items())), sep="\n")
    print(*(f"{command}, CPU seconds {when}: {total:.0f}" for (command, when), total in seconds.items()), sep="\n")
    print("Keys that are gone:", ", ".join(sorted(old_keys - new_keys)) or "none")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["write", "compare"])
    parser.add_argument("folders", type=Path, nargs=2)
    parser.add_argument("--only", default="", help="a pattern for 'MODEL COMMAND TARGET'")
    arguments = parser.parse_args()
    if arguments.action == "write":
        write(*arguments.folders, arguments.only)
    else:
        compare(*arguments.folders)
