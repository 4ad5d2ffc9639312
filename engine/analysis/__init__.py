"""Scores and segmentation."""
