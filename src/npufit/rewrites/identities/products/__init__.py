"""MatMul, Gemm, Einsum and attention."""
