"""Prediction of whole volumes, tile by tile."""
