"""Runs a file on LiteRT's reference kernels, in a child process, since a damaged file can crash or hang them."""

import pickle
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from npufit.errors import first_line
from npufit.graph.node import Array
from npufit.graph.runtime import RunError
from npufit.graph.tflite.reading import FlatModel

TIME_LIMIT_SECONDS = 600
# Its reference kernel sums one channel fewer than the usual one, so such a model runs on the usual kernels.
_WRONG_IN_REFERENCE = ("LOCAL_RESPONSE_NORMALIZATION",)


def run(
    model: FlatModel, indices: Mapping[str, int], feeds: Mapping[str, Array], names: Sequence[str]
) -> dict[str, Array]:
    """Only the operators between `feeds` and `names` run. Raises RunError."""
    fed, wanted = {indices[name]: array for name, array in feeds.items()}, [indices[name] for name in names]
    kept, is_reference = _needed(model, set(fed), set(wanted)), model.operator_types.isdisjoint(_WRONG_IN_REFERENCE)
    return dict(zip(names, in_child(model.content, fed, wanted, kept, is_reference)))


def in_child(*arguments: object) -> list[Array]:
    """`child.run` in a process of its own."""
    request = pickle.dumps(arguments)
    command = [sys.executable, "-P", str(Path(__file__).with_name("child.py"))]
    try:
        done = subprocess.run(command, input=request, capture_output=True, timeout=TIME_LIMIT_SECONDS, check=False)
    except subprocess.TimeoutExpired as error:
        raise RunError(f"it did not finish in {TIME_LIMIT_SECONDS} s") from error
    if done.returncode:
        raise RunError(f"it crashed with status {done.returncode}")
    answer = pickle.loads(done.stdout)
    if isinstance(answer, str):
        raise RunError(first_line(answer))
    return list(answer)


def _needed(model: FlatModel, fed: set[int], wanted: set[int]) -> list[int] | None:
    """The operators to run, or None for the file as it is."""
    main, kept = model.subgraph(0), []
    wanted = wanted - fed
    for position, operator in reversed(list(enumerate(main.operators))):
        # One without results sets a variable.
        if not operator.outputs or any(tensor.index in wanted for tensor in operator.outputs):
            kept.append(position)
            wanted.update(tensor.index for tensor in operator.inputs if tensor and tensor.index not in fed)
    is_whole = len(kept) == len(main.operators) and fed == {tensor.index for tensor in main.inputs}
    return None if is_whole and not model.has_old_biases else kept[::-1]
