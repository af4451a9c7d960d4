"""Whether a layer that is replayed from CUDA graphs gives what it gives when it is called."""

import torch
from torch import Tensor

import fusedformer as ff
from fusedformer.models.graphs.buckets import place
from fusedformer.models.graphs.cache import Graphs


@torch.no_grad()
def replays_exactly(device: torch.device, dtype: torch.dtype) -> bool:
    torch.manual_seed(0)
    w1, w2 = (torch.randn(2, 64, 64) / 8).to(device, dtype)
    graphs, results = Graphs(), []
    for lengths in ([9], [3, 12], [70, 1, 100], [5, 4, 2], [100, 120]):
        placement = place(lengths)
        assert placement is not None
        bucket, offsets, _ = placement

        def layer(x: Tensor, cu_seq: Tensor, longest: int = bucket.longest) -> Tensor:
            heads = x.view(-1, 2, 32)
            context = ff.varlen_attention(heads, heads, heads, cu_seq, cu_seq, longest, longest)
            return ff.add_layer_norm(ff.feed_forward(context.view_as(x), w1, None, w2, None), x)

        inputs = [
            torch.randn(bucket.tokens, 64).to(device, dtype),
            torch.tensor(offsets, dtype=torch.int32, device=device),
        ]
        replayed = graphs.run("weights", bucket, inputs, bucket.tokens, layer, Tensor.clone)
        results.append((replayed, layer(*inputs)))  # type: ignore[arg-type]
    # The first call only notes the weights.
    return len(graphs) == 2 and all(torch.equal(*pair) for pair in results[1:])
