"""Keeps the names of local folders out of a page that will be mailed."""

import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from npufit.graph import Graph

_USUAL_ROOTS = ("home", "Users", "root", "tmp", "var", "private", "mnt", "media", "opt", "srv", "data", "workspace")


def path_hider(files: Sequence[Path], graphs: Sequence[Graph]) -> Callable[[str], str]:
    """Leaves only the last part of a path. It goes by the first folders, since node names look like paths too."""
    names = {name for graph in graphs for node in graph.nodes for name in (node.name, *node.outputs)}
    own = {Path.cwd(), Path.home(), Path(tempfile.gettempdir()), *files, *(file.absolute() for file in files)}
    places = {place for path in own for place in (path, *path.parents) if place.name not in ("", "..")}
    folders = {str(place) for place in places if not place.is_file()} | {f"/{root}" for root in _USUAL_ROOTS}
    start = "|".join([*map(re.escape, sorted(folders, key=len, reverse=True)), "~", r"[A-Za-z]:(?=\\)"])
    path = re.compile(rf"(?<![\w/.-])(?:{start})[/\\](?:[^\s/\\]+[/\\])*(?P<last>[^\s,;]*)")

    def shortened(found: re.Match[str]) -> str:
        return found[0] if found[0] in names or found[0].rstrip(".:)'\"") in names else found["last"]

    return lambda text: path.sub(shortened, text)
