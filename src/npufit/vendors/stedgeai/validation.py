"""The files that `stedgeai validate` saves."""

import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from npufit.errors import InputError
from npufit.files import read_text
from npufit.graph import Array, QuantParams
from npufit.numerics.data.arrays import npz_readers, read_array, read_npz
from npufit.plugins import SavedRun

# m is the original model on the host, and c the compiled one.
_KEY = re.compile(r"([mc]_(?:in|out)puts)_(\d+)")
_FILE = re.compile(rf"(.*_val_){_KEY.pattern}\.(?:csv|npy)", re.IGNORECASE)
_HEADER = re.compile(r"\(([\d,; ]+)\)/(u?int8|u?int16|int32|float16|float32|float64|bool)")
_SCALE = re.compile(r"scale=\[?(\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)\]? zp=\[?(-?\d+)")
_SAVED = re.compile(r" - (\d{1,9})/\d")  # how many of the samples the file holds
_FIRST_OUTPUT = "c_outputs_1"


def find_validation(files: Sequence[Path]) -> Path | None:
    """ST's folder holds the same run several times over. The .npz is the fullest, and may have been renamed."""
    named = [path for path in files if path.name.lower().endswith("_val_io.npz")]
    named += [path for path in files if _FILE.fullmatch(path.name)]
    renamed = (path for path in files if path.suffix.lower() == ".npz" and _FIRST_OUTPUT in npz_readers(path))
    return next(chain(named, renamed), None)


def read_validation(path: Path) -> SavedRun:
    """From a `*_val_io.npz`, or from one `*_val_c_outputs_1.csv` or `.npy` and the files of that run beside it.

    Outputs are real numbers where a CSV header states their scale, and otherwise as they were saved.
    """
    named = _FILE.fullmatch(path.name)
    prefix = named[1] if named else path.name.removesuffix("io.npz")
    siblings = [(one, found) for one in sorted(path.parent.iterdir()) if (found := _FILE.fullmatch(one.name))]
    files = [(one, f"{found[2].lower()}_{found[3]}") for one, found in siblings if found[1] == prefix]
    archive = path.with_name(f"{prefix}io.npz") if named else path
    arrays = read_npz(archive) if not named or archive.is_file() else {}
    quants = {}
    for one, key in sorted(files, key=lambda item: item[0] == path):
        is_wanted = one == path or (named is not None and key not in arrays)
        if one.suffix.lower() == ".csv" and (is_wanted or key.startswith("c_outputs")):
            array, quant = read_csv(one)
            # A header that is left over from another run must not lend its scale.
            is_same_run = is_wanted or array is None or np.array_equal(array, arrays.get(key, ()))
            if quant and key.startswith("c_outputs") and is_same_run:
                quants[int(key.rpartition("_")[2]) - 1] = quant
            if array is not None and is_wanted:
                arrays[key] = array
        elif is_wanted:
            arrays[key] = read_array(one)
    if _FIRST_OUTPUT not in arrays:
        raise InputError(
            f"{path} holds no outputs of the device. ST leaves a CSV empty above 512 values a sample: "
            "give the *_val_io.npz, or validate with --save-csv."
        )
    series: dict[str, list[Array]] = {}
    for found in sorted(filter(None, map(_KEY.fullmatch, arrays)), key=lambda found: int(found[2])):
        series.setdefault(found[1], []).append(np.atleast_1d(arrays[found[0]]))
    for side in ("m_outputs", "c_outputs"):
        series[side] = [
            quants[at].dequantize(array) if at in quants and array.dtype == quants[at].dtype else array
            for at, array in enumerate(series.get(side, []))
        ]
    inputs = series.get("m_inputs") or series.get("c_inputs", [])
    return SavedRun(series["c_outputs"], inputs, series["m_outputs"])


def read_csv(path: Path) -> tuple[Array | None, QuantParams | None]:
    """The samples, or None when the file has only its header; and their quantisation parameters, if it states them."""
    comments = "\n".join(line for line in read_text(path).splitlines() if line.lstrip(' "').startswith("#"))
    table, header, stated = read_array(path), _HEADER.search(comments), _SCALE.search(comments)
    if header is None:
        return (table if table.size else None), None
    dtype, shape = np.dtype(header[2]), [int(size) for size in re.findall(r"\d+", header[1])]
    quant = None
    if stated and dtype.kind in "iu" and float(stated[1]) > 0:
        quant = QuantParams(np.array(stated[1], np.float32), np.array(int(stated[2])).astype(dtype))
    if not table.size:
        return None, quant
    if (saved := _SAVED.search(comments)) and len(table) < int(saved[1]):
        raise InputError(f"{path} is cut short: it holds {len(table)} of {saved[1]} samples. Give it as ST wrote it.")
    if table.shape[1] != np.prod(shape[1:]) or (dtype.kind in "iu" and not np.array_equal(table.astype(dtype), table)):
        raise InputError(
            f"The numbers in {path} do not fit the {header[0]} in its header. Give the file as ST wrote it."
        )
    return table.astype(dtype).reshape(-1, *shape[1:]), quant
