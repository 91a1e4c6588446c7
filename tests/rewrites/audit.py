"""Lists the rewrites that lack a property test over shapes and opsets, or a near miss.

Run it as `python -m tests.rewrites.audit`. It runs the tests and counts what they really put through each rewrite.
"""

import os
import sys

import pytest

from npufit.rewrites.registry import all_rewrites

TESTS = ["tests/rewrites", "tests/quantize/test_gaps.py", "tests/fix/test_qnn_cures.py"]


def gaps():
    from tests.rewrites.harness import DRAWN, NEAR_MISSES

    for rewrite_id in all_rewrites():
        if len({types for _, types in DRAWN[rewrite_id]}) < 2:
            yield f"{rewrite_id}: no property test over shapes"
        elif len({opset for opset, _ in DRAWN[rewrite_id]}) < 2:
            yield f"{rewrite_id}: no property test over opsets"
        if rewrite_id not in NEAR_MISSES:
            yield f"{rewrite_id}: no near miss"


if __name__ == "__main__":
    os.environ.setdefault("NPUFIT_EXAMPLES", "80")
    status = pytest.main(["-q", "-k", "not onnx_node_cases", *TESTS])
    found = list(gaps())
    print("\n".join(found) or f"All {len(all_rewrites())} rewrites have both.")
    sys.exit(status or bool(found))
