"""Finds a wrong operator from numbers, which tell far more in one call than a yes or a no.

First every layer is judged on the device's own inputs. Exposing the layers can undo the very fusion that is wrong, so
next many small pieces of the model go side by side into one model, each with its own inputs, and are judged apart.
"""

from collections.abc import Sequence

from npufit.device.cutter import Cutter
from npufit.device.piece import Piece
from npufit.graph.op_types import WEIGHTED
from npufit.graph.packing import Pack
from npufit.graph.runtime import RunError
from npufit.numerics.layers import LayerJudge
from npufit.reduction.matching import CheckAnswer, worst_wrong
from npufit.reduction.tester import Tester
from npufit.toolchain.seam import Outcome

LARGEST_FUSION = 8  # operators
MAX_PIECES = 256
MAX_SIDE_BY_SIDE_ELEMENTS = 2**26
Window = tuple[int, ...]


class Locator:
    def __init__(self, parts: Cutter, tester: Tester) -> None:
        self._parts, self._tester = parts, tester

    def wrong_layer(self, wholes: Sequence[Piece]) -> CheckAnswer:
        """The first wrong layer and the sample that shows it. `wholes` are one model with different samples."""
        label = "every layer on its own inputs"
        question = label if wholes[0].digest == self._parts.whole().digest else f"{label} {wholes[0].digest}"
        return self._tester.ask(question, label, lambda: self._judge_layers(wholes, label))

    def wrong_fusion(self) -> Window:
        """The fewest connected operators that are wrong together."""
        parts = self._parts
        ends = [number for number, node in enumerate(parts.operators) if not parts.graph.is_constant(node)]
        windows = [window for window in map(self._window, ends) if len(window) > 1]
        for batch in self._batches(windows):
            if window := self._first_wrong(batch):
                smaller = next(iter(self._batches(self._connected_parts(window))), [])
                return self._first_wrong(smaller) or window
        return ()

    def _judge_layers(self, wholes: Sequence[Piece], label: str) -> CheckAnswer:
        parts, session = self._parts, self._tester.session
        graph = wholes[0].graph
        if not session.toolchain.dumps_layers:
            inner = (tensor.aliases[-1] for op in graph.ops() for tensor in op.outputs if parts.can_cut(tensor.name))
            graph = graph.copy(outputs=list(dict.fromkeys([*graph.outputs, *inner])))
        outcomes = session.run(graph, [whole.feeds for whole in wholes], label, dump_layers=True, is_patient=True)
        for sample, (whole, outcome) in enumerate(zip(wholes, outcomes)):
            if outcome.status == "ok" and (layer := self._first_wrong_layer(whole, outcome)):
                return CheckAnswer("shows", "wrong-result", operators=layer, sample=sample)
        return CheckAnswer("gone", "wrong-result")

    def _first_wrong_layer(self, whole: Piece, outcome: Outcome) -> Window:
        numbers, tensors = self._parts.numbers, {**(outcome.layers or {}), **outcome.outputs}
        try:
            verdicts = LayerJudge(whole.graph, whole.feeds, tensors, self._tester.matcher.precision)
            wrong = next((verdict for verdict in verdicts if verdict.status == "wrong"), None)
        except RunError:
            return ()
        return tuple(numbers[op.name] for op in wrong.run.ops if op.name in numbers) if wrong else ()

    def _window(self, end: int) -> Window:
        """An operator with its nearest ancestors. No fusion reaches through a layer with weights."""
        parts, window = self._parts, [end]
        for number in window:
            if number == end or parts.graph.op(parts.operators[number]).type not in WEIGHTED:
                earlier = [one for one in parts.producers(number) if not parts.graph.is_constant(parts.operators[one])]
                window += [one for one in earlier if one not in window][: LARGEST_FUSION - len(window)]
        return tuple(window)

    def _connected_parts(self, window: Window) -> list[Window]:
        """Those that end in the same operator, the smallest first."""
        found = [window[:1]]
        for piece in found:
            earlier = {one for number in piece for one in self._parts.producers(number)}
            grown = (tuple(one for one in window if one in piece or one == new) for new in window if new in earlier)
            found += [one for one in dict.fromkeys(grown) if one not in found]
        return [piece for piece in found if piece != window]

    def _batches(self, pieces: Sequence[Window]) -> list[list[Window]]:
        graph, batches, elements = self._parts.graph, list[list[Window]](), 0
        for piece in pieces:
            nodes = (self._parts.operators[number] for number in piece)
            size = sum(graph.type(name).size or 0 for node in nodes for name in (*node.reads, *node.outputs))
            if not batches or len(batches[-1]) == MAX_PIECES or elements + size > MAX_SIDE_BY_SIDE_ELEMENTS:
                batches.append([])
                elements = 0
            batches[-1].append(piece)
            elements += size
        return batches

    def _first_wrong(self, pieces: Sequence[Window]) -> Window:
        def observe() -> CheckAnswer:
            copies = [self._parts.piece(piece) for piece in pieces]
            pack = Pack([copy.graph for copy in copies])
            outcome = self._tester.session.run_one(pack.graph, pack.joined([copy.feeds for copy in copies]), label)
            for index, piece in enumerate(pieces) if outcome.status == "ok" else ():
                if worst_wrong(self._tester.matcher.verdicts(copies[index], pack.share(index, outcome.outputs))):
                    return CheckAnswer("shows", "wrong-result", operators=piece)
            return CheckAnswer("gone", "wrong-result")

        label = f"{len(pieces)} pieces side by side"
        return self._tester.ask(label, label, observe).operators if pieces else ()
