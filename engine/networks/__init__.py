"""Layers, presets, network formats and the model file."""
