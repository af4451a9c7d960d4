"""Everything against its PyTorch alternative, at sizes that nothing was tuned for."""
