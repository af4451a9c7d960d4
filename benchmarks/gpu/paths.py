"""What the script needs of the repository, relative to its root."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# Runs a module under the tests' Triton interpreter. Triton's own computes bfloat16 wrongly.
INTERPRETER = "tests/support/interpreter.py"
OWN_TESTS = "tests/test_gpu_script*.py"
REHEARSED_TESTS = "tests/ops/test_linear_few_rows.py"
KERNEL_VARIANT_TESTS = "tests/cuda_backend/test_kernel_variants.py"

DEFAULTS = "python/fusedformer/backends/gpu_defaults.json"
TILES = "python/fusedformer/triton/tiles.json"
PAGE = "docs/gpu-script.md"
