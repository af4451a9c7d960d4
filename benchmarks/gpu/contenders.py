"""The names under which times are recorded."""

FUSED, GRAPHS, WITHOUT_HOPPER = "fused", "fused, graphs", "fused, general kernels"
HUGGING_FACE, HUGGING_FACE_EAGER = "Hugging Face SDPA", "Hugging Face eager"
NESTED = "nested nn.TransformerEncoder"
EAGER, FLEX = "eager", "FlexAttention"
# name -> torch.compile's mode
COMPILED = {"torch.compile": "default", "torch.compile, graphs": "reduce-overhead"}
BACKENDS = ("cuda", "cublas", "triton", "torch")
OURS = (FUSED, GRAPHS, WITHOUT_HOPPER, *BACKENDS)
# The workloads that measure the card's ceilings.
COPY, MATMUL = "copy", "matmul"
