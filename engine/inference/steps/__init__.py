"""Runs the steps of a model, block by block: each makes a lazy `Volume` of the one before it."""
