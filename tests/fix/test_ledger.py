"""The ledger's verdicts are those of a fresh look, also where it reuses what a patch did before."""

from npufit.prediction.judge import Judge
from npufit.rewrites.candidate import propose
from npufit.rewrites.registry import all_rewrites
from npufit.rules.target import resolve
from npufit.search.ledger import Ledger
from npufit.search.objective import Score
from tests.support import graph


class CountingJudge(Judge):
    calls = 0

    def __call__(self, op):
        self.calls += 1
        return super().__call__(op)


def test_a_patch_is_judged_again_only_after_other_patches():
    subject = graph("(float[1,8,4,4] x) => (y) { [a] t = Sub(c, x) [b] y = Sub(c, t) }", c=1.0)
    judge = CountingJudge(resolve("tda4vh", "10.1"), subject)
    ledger = Ledger(subject, judge)
    first, second = (propose(all_rewrites()["sub-to-mul-add"], op).patch for op in subject.ops())

    def total(of):
        return Score.total(of.score(node) for node in subject.nodes)

    start = total(ledger)

    def calls_for(*patches):
        with ledger.trial():
            for patch in patches:
                before = judge.calls
                ledger.apply(patch)
            calls = judge.calls - before
            assert total(ledger) == total(Ledger(subject.copy(), judge)) == start.plus(ledger.change) != start
        assert total(ledger) == start and ledger.change == Score()
        return calls

    assert calls_for(second) > 0
    assert calls_for(second) == 0
    assert calls_for(first, second) > 0
