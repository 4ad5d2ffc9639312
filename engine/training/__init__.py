"""Losses, optimisers, the training loop and its checkpoints."""
