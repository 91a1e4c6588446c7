"""The smallest model for each fault that `probe` found on Qualcomm's emulator, by the rule that it is to draw."""

REPRODUCERS = {
    "qnn-defect-pad-end": """
        <ir_version: 7, opset_import: ["" : 13]>
        fault (float[1,4,7,10] x) => (y) <int64[8] pads = {0,0,0,0,0,0,1,1}> { y = Pad(x, pads) }
    """,
    "qnn-defect-conv-left-padding": """
        <ir_version: 7, opset_import: ["" : 13]>
        fault (float[1,4,12] x) => (y) <int64[3] size = {6,4,3}> {
            w = ConstantOfShape<value = float[1] {0.5}>(size)
            y = Conv<pads = [3,3]>(x, w)
        }
    """,
    "qnn-defect-conv-transpose-unpadded-output-padding": """
        <ir_version: 7, opset_import: ["" : 13]>
        fault (float[1,4,13] x) => (y) <int64[3] size = {4,6,4}> {
            w = ConstantOfShape<value = float[1] {0.5}>(size)
            y = ConvTranspose<strides = [2], output_padding = [1]>(x, w)
        }
    """,
    "qnn-defect-average-pool-3d-padding": """
        <ir_version: 7, opset_import: ["" : 13]>
        fault (float[1,2,5,6,8] x) => (y) {
            y = AveragePool<kernel_shape = [3,3,3], pads = [1,1,1,1,1,1], count_include_pad = 1>(x)
        }
    """,
    "qnn-defect-prelu-rank-5": """
        <ir_version: 7, opset_import: ["" : 13]>
        fault (float[1,4,3,7,10] x) => (y) <float[1,4,1,1,1] slope = {0.1,0.2,0.3,0.4}> { y = PRelu(x, slope) }
    """,
    "qnn-defect-pow-rank-5-batch": """
        <ir_version: 7, opset_import: ["" : 13]>
        fault (float[2,3,3,4,5] x, float[1,1,1,4,5] e) => (y) { y = Pow(x, e) }
    """,
    "qnn-defect-clip-attributes-quantized": """
        <ir_version: 7, opset_import: ["" : 10]>
        fault (float[1,4,7,10] x) => (y) <float s = {0.02}, float t = {0.008}, uint8 z = {128}, uint8 o = {0}> {
            q = QuantizeLinear(x, s, z)
            d = DequantizeLinear(q, s, z)
            c = Clip<min = 0.5, max = 2.0>(d)
            r = QuantizeLinear(c, t, o)
            y = DequantizeLinear(r, t, o)
        }
    """,
    "qnn-defect-scatter-elements-negative-index": """
        <ir_version: 7, opset_import: ["" : 13]>
        fault (float[1,4,8] x, int64[1,4,1] i, float[1,4,1] u) => (y) { y = ScatterElements<axis = -1>(x, i, u) }
    """,
}
