"""TorchScript, whose public names older versions of torch have and 2.16 has not."""

from torch.jit._script import script
from torch.jit._trace import trace

__all__ = ["script", "trace"]
