"""The user's sample data (--inputs) as feeds for a graph."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from npufit.errors import InputError
from npufit.graph import Array, Graph
from npufit.numerics.archives import read_npz
from npufit.numerics.reference import Feeds

InputSource = Sequence[str] | Mapping[str, Array]


def read_inputs(graph: Graph, source: InputSource) -> list[Feeds]:
    """One feed dictionary a sample, from the values of --inputs or from arrays by input name."""
    if isinstance(source, Mapping):
        return [_fitted(graph, source)]
    return [_fitted(graph, read_npz(Path(path))) for path in source]


def _fitted(graph: Graph, arrays: Mapping[str, Array]) -> Feeds:
    feeds = {}
    for name, known in graph.inputs.items():
        if name not in arrays:
            raise InputError(f"The sample data has no array for input {name!r}. Key the arrays by input name.")
        if known.shape not in (None, arrays[name].shape):
            raise InputError(f"Input {name!r} needs the shape {known.shape}, not {arrays[name].shape}. Reshape it.")
        feeds[name] = arrays[name].astype(known.dtype)
    return feeds
