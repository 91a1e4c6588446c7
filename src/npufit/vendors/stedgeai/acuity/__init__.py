"""Acuity, the compiler and emulator that VeriSilicon makes for the NPU of the STM32MP2."""
