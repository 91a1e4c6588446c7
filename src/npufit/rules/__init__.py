"""Chips, SDK releases and their rules, all as data. Nothing here imports onnx, so it loads quickly."""
