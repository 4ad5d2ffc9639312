"""Checks of derivatives: of every op and loss, or of one network."""
