"""What only a GPU's user meets, shown with stand-ins."""

import types
from contextlib import nullcontext
from unittest.mock import MagicMock

import pytest
import torch

import fusedformer as ff
from conformance import kernel_calls
from fusedformer.cli.memory import peak_bytes
from fusedformer.models.graphs.cache import Recorder
from tiny_models import inputs_for, layers_run, pair

HEAD = "BertForSequenceClassification"


class Gelu:
    def forward(self, x):
        return torch.nn.functional.gelu(x)


@pytest.mark.parametrize(
    ("repository", "tokens"), [("kernels-community/activation", [12, 3]), ("someone/else", [])]
)
def test_an_activation_from_the_kernel_hub(repository, tokens):
    fused, stock = pair(HEAD)
    for layer in fused.bert.encoder.layer:
        activation = layer.intermediate.intermediate_act_fn
        activation.forward = types.MethodType(Gelu.forward, activation)
        activation._kernel_repo = types.SimpleNamespace(_repo_id=repository)
    with kernel_calls() as calls:
        torch.testing.assert_close(*(model(**inputs_for(model))[0] for model in (fused, stock)))
    assert layers_run(calls) == tokens


def replicate(module):
    """What DataParallel does, less the copying between GPUs. A replica has no parameters."""
    replica = module._replicate_for_data_parallel()
    replica._modules.update({name: replicate(child) for name, child in module.named_children()})
    for name, parameter in module._parameters.items():
        setattr(replica, name, None if parameter is None else parameter.clone())
    return replica


@pytest.mark.parametrize("head", [HEAD, "MPNetForSequenceClassification", "T5EncoderModel"])
def test_a_data_parallel_replica_with_eager_attention(head):
    fused, stock = pair(head, True if "T5" in head else None, attn_implementation="eager")
    inputs = inputs_for(stock)
    with kernel_calls() as calls:
        found = replicate(fused)(**inputs)[0]
    torch.testing.assert_close(found, fused(**inputs)[0])
    assert layers_run(calls)[0] == 12


@pytest.mark.parametrize("head", ["BertModel", "MPNetModel", "GPT2Model"])
@pytest.mark.parametrize("skip_padding", [None, True])
def test_a_mask_that_was_left_on_the_host(head, skip_padding):
    fused, _ = pair(head, skip_padding, attn_implementation="eager")
    inputs = inputs_for(fused)
    out = fused.to("meta")(**inputs | {"input_ids": inputs["input_ids"].to("meta")})[0]
    assert (out.device.type, out.shape) == ("meta", (3, 6, 32))


def test_a_graph_takes_its_cublas_workspace_from_its_own_pool(monkeypatch):
    cuda = MagicMock()
    cuda.stream.return_value = nullcontext()
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", cuda.clear, raising=False)
    Recorder(torch.device("cuda", 0)).record(cuda.run)
    steps = [name.rpartition(".")[2] for name, _, _ in cuda.mock_calls]
    assert [step for step in steps if step.startswith(("run", "clear", "capture"))] == [
        *("run", "clear"),
        *("capture_begin", "run", "capture_end", "clear"),
    ]


def saved_bytes(model, inputs):
    storages = {}

    def note(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        kept = model(**inputs)
    del kept
    return sum(storages.values())


@pytest.mark.parametrize("head", [HEAD, "BertModel", "MPNetForSequenceClassification"])
@pytest.mark.parametrize("lengths", [[200, 30, 60, 90], [200, 199, 200, 200], [200] * 4], ids=str)
def test_on_torchs_operators_padding_is_skipped_in_no_more_memory(head, lengths):
    fused, stock = pair(head)
    mask = (torch.arange(200) < torch.tensor(lengths)[:, None]).long()
    inputs = {"input_ids": mask * 5, "attention_mask": mask}
    with ff.backend("torch"):
        assert saved_bytes(fused, inputs) <= saved_bytes(stock, inputs)
        with torch.no_grad(), torch.profiler.profile(record_shapes=True) as profile:
            fused(**inputs)
        with torch.no_grad():
            peaks = [
                peak_bytes(lambda m=m: m(**inputs), torch.device("cpu")) for m in (fused, stock)
            ]
    first = next(event for event in profile.events() if event.name == "aten::addmm")
    is_worth_packing = head != "BertModel" and sum(lengths) < 700
    assert first.input_shapes[1][0] == (sum(lengths) if is_worth_packing else 800)
    assert peaks[0] <= peaks[1]
