"""Stands in for TIDL-RT's importer and PC inference programs, as TI's published source has them behave.

They compute on the CPU. A key that they do not know is passed over, and a file that they cannot open ends them well.
"""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession  # the real one, in any case

_TYPES = {"0": np.uint8, "1": np.int8, "2": np.uint16, "3": np.int16, "6": np.float32}


def write_traces(model, feeds, listing, base):
    """The float trace of each layer in a layer_info.txt that is named after a node's result."""
    import onnx

    proto = onnx.load_from_string(Path(model).read_bytes())
    results = [name for node in proto.graph.node for name in node.output]
    del proto.graph.output[:]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
    arrays = dict(zip(results, InferenceSession(proto.SerializeToString()).run(None, feeds)))
    for _, number, name in map(str.split, listing.read_text("utf-8").splitlines()):
        if name in arrays:
            *outer, height, width = (1,) * (6 - arrays[name].ndim) + arrays[name].shape
            sizes = "{:04}_{:04}_{:05}_{:05}".format(*outer)
            arrays[name].astype("f").tofile(f"{base}{int(number):04}_{sizes}_{width:05}x{height:05}_float.bin")


def _settings(path):
    rows = (shlex.split(line, comments=True) for line in Path(path).read_text("utf-8").splitlines())
    return {key: values for key, _, *values in rows}


def _import(settings):
    model = Path(settings["inputNetFile"][0])
    if b"DequantizeLinear" in model.read_bytes() and settings.get("preQuantizedModel") != ["1"]:
        sys.exit("[TIDL Import] UNSUPPORTED: DequantizeLinear needs a model that is declared pre-quantised")
    assert all(Path(settings[key][0]).exists() for key in ("inData", "tidlStatsTool"))
    network = settings["outputNetFile"][0]
    shutil.copy(model, network)
    Path(f"{settings['outputParamsFile'][0]}1.bin").write_text(json.dumps(settings))
    names = [*settings["inDataNamesList"][0].split(","), *settings["outDataNamesList"][0].split(",")]
    rows = "".join(f"{at} {at} {name} \n" for at, name in enumerate(names))
    Path(f"{network}.layer_info.txt").write_text(rows, "utf-8")


def _infer(settings):
    """Types and order come from the importer's file, whatever these settings say."""
    network, imported = settings["netBinFile"][0], json.loads(Path(settings["ioConfigFile"][0]).read_text())
    session = InferenceSession(Path(network).read_bytes())
    shapes = {one.name: one.shape for one in session.get_inputs()}
    inputs = list(zip(imported["inDataNamesList"][0].split(","), imported["rawDataInElementType"]))
    with Path(settings["inData"][0]).open("rb") as raw, Path(settings["outData"][0]).open("wb") as out:
        for _ in range(int(settings["numFrames"][0])):
            feeds = {
                name: np.fromfile(raw, _TYPES[code], np.prod(shapes[name])).reshape(shapes[name])
                for name, code in inputs
            }
            for array in session.run(imported["outDataNamesList"][0].split(","), feeds):
                array.astype("f" if settings["writeOutput"] == ["2"] else "b").tofile(out)
            if settings["writeTraceLevel"] == ["3"]:
                write_traces(network, feeds, Path(f"{network}.layer_info.txt"), settings["traceDumpBaseName"][0])


if __name__ == "__main__":
    replay, stage = Path(os.environ["REPLAY"]), Path(sys.argv[0]).stem
    is_importer = stage == "tidl_model_import"
    assert sys.argv[1].startswith("s:") != is_importer  # without the prefix it is a list of configurations
    given = _settings(sys.argv[1].removeprefix("s:"))
    with (replay / "calls.jsonl").open("a") as calls:
        print(json.dumps({"stage": stage, **given}), file=calls)
    if (log := replay / f"{stage}.log").exists():
        sys.stdout.buffer.write(log.read_bytes())
    made = len((replay / "calls.jsonl").read_text().splitlines())
    if not (quits := replay / f"{stage}.quits").exists() or made < int(quits.read_text() or 0):
        (_import if is_importer else _infer)(given)
