"""Timings of convolutions and of whole networks, through the code that `train` and `infer` run."""
