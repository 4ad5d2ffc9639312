"""The results folders of nnU-Net v2, read without nnU-Net or PyTorch. docs/nnunet.md says what is reproduced."""
