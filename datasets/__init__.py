"""Volumes and their formats, boxes, targets, augmentation and sampling."""
