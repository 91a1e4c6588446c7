import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.rewrites.harness import declined, op_types, quantized, rewritten
from tests.support import dims, graph


def reshaping(shape, result, opset=13):
    return graph(f"(float[{dims(shape)}] x) => (y) {{ [culprit] y = Reshape(x, to) }}", opset, to=np.array(result))


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data(), st.sampled_from([11, 13, 21]), st.booleans())
def test_reshape_to_gather_needs_no_reshape(shape, data, opset, is_quantized):
    original = reshaping(shape, data.draw(st.permutations([*shape[1:], 1, -1])), opset)
    assert "Reshape" not in op_types(rewritten(quantized(original) if is_quantized else original, "reshape-to-gather"))


def test_reshape_to_gather_declines_a_huge_table():
    declined(reshaping([2048, 1024], [-1]), "reshape-to-gather", "between 1 and")
