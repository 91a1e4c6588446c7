"""The simulated device as a slow toolchain, on a clock of its own, so that an hour of calls takes seconds."""

from npufit.device.session import Session
from npufit.toolchain.interface import Outcome
from tests.simulation.device import StandIn


class SlowStandIn(StandIn):
    def __init__(self, *faults, each=5.0, a_node=0.02, start=0.0, more=lambda graph: 0.0, **settings):
        """A call takes `each` seconds, `a_node` for each node, `more(graph)`, and `start` until one has ended."""
        super().__init__(*faults, **settings)
        self.each, self.a_node, self.start, self.more = each, a_node, start, more
        self.now, self.waits = 0.0, []  # the seconds of each call that timed out

    def session(self):
        return Session(self, clock=lambda: self.now)

    def _call(self, graph, feeds, scratch, dump_layers):
        seconds = self.start + self.each + self.a_node * len(graph.nodes) + self.more(graph)
        outcome = super()._call(graph, feeds, scratch, dump_layers) if seconds <= self.time_limit else None
        if outcome is None or outcome.status == "timeout":
            self.now += self.time_limit
            self.waits.append(self.time_limit)
            return Outcome("timeout", f"no answer within {self.time_limit:g} s")
        self.now, self.start = self.now + seconds, 0.0
        return outcome
