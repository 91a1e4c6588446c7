import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from npufit.api.fixing import fix_graph
from npufit.rules.target import resolve
from tests.rewrites.arithmetic import flags, replaced
from tests.rewrites.harness import declined
from tests.support import dims, graph

opsets = st.sampled_from([17, 18, 20, 21])


def stft(shape, length, step, onesided=1, has_window=True, opset=17):
    operands = "window" if has_window else ", length"
    text = f"(float[{dims(shape)}] x) => (y) {{ [culprit] y = STFT<onesided={onesided}>(x, step, {operands}) }}"
    return graph(text, opset, step=step, length=length, window=np.hanning(length + 2)[1:-1])


@given(st.integers(1, 2), st.integers(2, 20), st.integers(1, 9), st.integers(0, 30), flags, flags, opsets)
def test_stft_to_conv(batch, length, step, more, onesided, has_window, opset):
    replaced(stft([batch, length + more, 1], length, step, onesided, has_window, opset), "stft-to-conv", "STFT")


@given(st.lists(st.integers(2, 9), min_size=2, max_size=3), st.integers(1, 2), flags, flags, st.data(), opsets)
def test_dft_to_matmul(shape, parts, inverse, onesided, data, opset):
    axis = data.draw(st.integers(1, len(shape) - 1))
    length = data.draw(st.sampled_from(["", "length"]))
    settings = f"inverse={inverse}, onesided={int(onesided and parts == 1 and not inverse)}"
    call = (
        f"DFT<{settings}>(x, {length}, axis)"
        if opset >= 20
        else f"DFT<{settings}, axis={axis}>(x{length and ', length'})"
    )
    text = f"(float[{dims([*shape, parts])}] x) => (y) {{ [culprit] y = {call} }}"
    replaced(graph(text, opset, axis=axis, length=data.draw(st.integers(2, 12))), "dft-to-matmul", "DFT")


def test_near_misses():
    declined(stft([1, 32, 2], 8, 4, onesided=0), "stft-to-conv", "complex")
    declined(graph("(float[1,4096,1] x) => (y) { [culprit] y = DFT(x) }", 17), "dft-to-matmul", "2,048")


def test_a_spectrogram_comes_onto_the_npu():
    for target in (resolve("sm8650"), resolve("tda4vh", "10.1")):
        assert fix_graph(stft([1, 4000, 1], 512, 160), target)[1].after.whole
