"""The backend of `torch.compile(module, backend="znn")`. PyTorch loads it through an entry point."""
