"""From failing and healthy examples to short rules that hold for the first and for none of the second.

    for hypothesis in learn([Example(op)], [Example(other) for other in healthy]):
        rules = rules_of(hypothesis, "learned", "wrong-result", source="our board")

Conditions on settings are preferred to conditions on sizes, so that a rule holds at sizes that were never run. A rule
is called measured only as far as its evidence reaches, and inferred beyond.
"""

from npufit.learning.examples import Example
from npufit.learning.hypotheses import FEW_EXAMPLES, Hypothesis, learn, named, rules_of

__all__ = ["FEW_EXAMPLES", "Example", "Hypothesis", "learn", "named", "rules_of"]
