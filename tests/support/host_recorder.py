"""Stands in for CUDA graphs on a CPU, and fails as they would.

A replay runs no Python of the model. It repeats the recorded ops on the very memory that they used,
so a weight that has moved is not seen, and the last replay's result is overwritten.
"""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        reads_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert not reads_values & set(op.tags), f"{op} cannot be captured"
        if not op.is_view:
            self.steps.append(
                (op, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result)))
            )
        return result

    def replay(self):
        for op, args, kwargs, result in self.steps:
            for target, value in zip(
                tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True
            ):
                target.copy_(value)


class HostRecorder:
    @staticmethod
    def serves(device):
        return True

    def __init__(self, device):
        pass

    def record(self, function):
        # That would break every later capture outside it, in the whole process.
        assert not torch.is_inference_mode_enabled()
        with _Tape() as tape:
            result = function()

        return tape.replay, result

    def turn(self):
        return nullcontext()

    def finish(self):
        pass
