"""The steps of `quantize` that nothing else needs. `npufit.quantization` chooses and writes the parameters."""
