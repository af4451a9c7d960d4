"""Takes a bare card to results, and adopts them. docs/gpu-script.md describes it."""
