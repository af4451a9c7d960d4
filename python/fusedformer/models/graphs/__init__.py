"""Replaying an encoder from CUDA graphs."""
