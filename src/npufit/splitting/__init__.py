"""Cuts a model into an NPU head and a CPU tail."""
