"""Synthetic vendor output, written by us in the published formats. None of it came from a real tool."""

import json

from tests.support import graph

GATED = """(float[1,4,6,6] x, float[1,4,1,1] g) => (float[1,4,6,6] y) {
    [first] a = Relu(x)
    [gate] b = Mul(a, g)
    [last] y = Relu(b)
}"""

TIDL_9 = """\
Supported TIDL layer type ---            Relu -- first
ALLOWLISTING : MUL layer : The variable inputs must have the same shape --  file info - import.cpp , 12
Unsupported (TIDL check) TIDL layer type ---             Mul
Supported TIDL layer type ---            Relu -- last

Preliminary subgraphs created = 2
Final number of subgraphs created are : 2, - Offloaded Nodes - 2, Total Nodes - 3
**                ALL MODEL CHECK PASSED          **
**                ALL MODEL CHECK PASSED          **
"""

TIDL_10 = """\
|          TIDL Tools Version          |              10_01_04_00             |
|         C7x Firmware Version         |              10_01_00_01             |
\x1b[33m[TIDL Import] [PARSER] UNSUPPORTED: Allowlisting : Layer name - gate : Not this one -- [check.cpp, 85]\x1b[0m
------------------------- Subgraph Information Summary -------------------------
|          Core           |      No. of Nodes       |   Number of Subgraphs   |
-------------------------------------------------------------------------------
| C7x                     |                       2 |                       2 |
| CPU                     |                       1 |                       x |
-------------------------------------------------------------------------------
| Node | Node Name |    Reason    |
-----------------------------------
| Mul  | gate      | Not this one |
-----------------------------------
============================= [Parsing Completed] =============================
| Layer          | Nodes before optimization | Nodes after optimization |
| TIDL_ReLULayer |                         1 |                        0 |
======================== Subgraph Compiled Successfully ========================
======================== Subgraph Compiled Successfully ========================
"""

TIDL_ARTIFACTS = {
    "allowedNode.txt": "2\n1\n0\n1\n2\n",
    "onnxrtMetaData.txt": "numGraphNodes=3\n0:subGraphName=subgraph_0\n",
    "subgraph_0_tidl_net.bin": "",
    "subgraph_1_tidl_net.bin": "",
    "tempDir/graphvizInfo.txt": (
        "3\n0 first Relu outputAdjNodes 1 1 inputAdjNodes 0 x additionalOutput 0 diagInfo SUPPORTED: yes\n"
        "1 gate Mul outputAdjNodes 1 2 inputAdjNodes 1 0 additionalOutput 0 diagInfo UNSUPPORTED: Mul : Not this one\n"
        "2 last Relu outputAdjNodes 0 y inputAdjNodes 1 1 additionalOutput 0 diagInfo SUPPORTED: yes\n"
    ),
    "tempDir/subgraph_0_tidl_net.bin.layer_info.txt": "0 0 x_original \n1 1 x \n2 2 a \n",
    "tempDir/subgraph_1_tidl_net.bin.layer_info.txt": "0 0 b_original \n1 1 b \n2 2 y \n",
}


def gated():
    return graph(GATED)


def epoch_table(epochs, version="2.2.0-20266"):
    """`epochs` holds "HW", or a kind and an operator such as ("SW", "Softmax")."""
    rows = [(one, "") if isinstance(one, str) else one for one in epochs]
    soft, hybrid = (sum(kind == wanted for kind, _ in rows) for wanted in ("SW", "Hybrid"))
    lines = [f"ST Edge AI Core v{version} 123456789", "Epochs details"]
    if version.startswith("2"):
        lines += [f"Total number of epochs: {len(rows)} of which {soft + hybrid} implemented in software"]
        lines += [f"epoch {at:<5} " + (f"-SW-   ({op:^20})" if op else kind) for at, (kind, op) in enumerate(rows, 1)]
    else:
        lines += [f"Total number of epochs       {len(rows)}", f">> pure software (SW) epochs     {soft}"]
        lines += [f">> hybrid epochs (using both software and hardware)   {hybrid}", "+------+------+------+"]
        lines += [f"| epoch_{at:<8} | {kind:^6} | {op:^18} |" for at, (kind, op) in enumerate(rows, 1)]
    return "\n".join(lines) + "\n"


def timings(rows):
    """`rows` holds a kind such as "SW" or "" and the milliseconds."""
    lines = [f"duration : {sum(time for _, time in rows):.3f} ms by sample", "Inference time per node"]
    for at, (kind, time) in enumerate(rows, 1):
        lines.append(f"{at - 1}  -  epoch {kind and f'({kind})'}  {time:.3f}  1.0%  2.0%  [ 1 2 3 ]  EpochBlock_{at}")
    return "\n".join(lines) + "\n"


def c_info(epochs, signature):
    """`epochs` holds a mapping, the compiler's node and its operator, in the layout of 3.0 and later."""
    files = [{"name": "m.onnx", "signature": f"0x{signature}"}]
    tool = {"name": "ST.EdgeAI.Core", "version": "3.0.0-20426 1", "input_model": {"model_files": files}}
    nodes = [
        {"name": f"epoch_{at}", "mapping": mapping, "subgraph_nodes": [{"name": name, "type": op}]}
        for at, (mapping, name, op) in enumerate(epochs, 1)
    ]
    return json.dumps({"json_schema_version": "2.0", "environment": {"tools": [tool]}, "graphs": [{"nodes": nodes}]})


def name_table(tensors, signature):
    document = json.loads(c_info([], signature))
    names = {node: {"names": [tensor]} for node, tensor in tensors.items()}
    return json.dumps({"environment": document["environment"], "nodes": names})
