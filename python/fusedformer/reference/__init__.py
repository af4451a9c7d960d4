"""Every op in plain PyTorch: the specification, the fallback, and the tests' oracle.

These take checked arguments, work on any device, and are differentiable to any order.
"""
