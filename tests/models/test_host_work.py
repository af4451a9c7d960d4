"""How often a forward waits for the device, and how many kernels a layer launches."""

import warnings

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import fusedformer as ff
from conformance import kernel_calls
from fusedformer.backends import cuda_library
from fusedformer.ops import tracing
from tiny_bert import batch
from tiny_models import pair

FAMILIES = ["Bert", "Roberta", "XLMRoberta", "Electra", "DistilBert", "MPNet"]


class DeviceReads(TorchFunctionMode):
    """Takes the inputs, and all that is computed from them, to be on a device."""

    def __init__(self, inputs):
        self.on_device, self.count = {id(x): x for x in inputs}, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not any(id(x) in self.on_device for x in tree_leaves((args, kwargs))):
            return result
        if function.__name__ in ("cpu", "item", "tolist", "nonzero", "__bool__", "__int__"):
            self.count += 1
            return result.clone() if isinstance(result, torch.Tensor) else result
        self.on_device |= {id(x): x for x in tree_leaves(result) if isinstance(x, torch.Tensor)}
        return result


@pytest.mark.parametrize("kind", ["none", "right"])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_forward_reads_from_the_device_once(family, kind, monkeypatch):
    monkeypatch.setattr(tracing, "_DEFAULT_DEVICE", __name__)  # or the mode would get stock code
    model, inputs = pair(f"{family}ForSequenceClassification")[0], batch(kind)
    with kernel_calls() as calls, DeviceReads(inputs.values()) as reads:
        model(**inputs)
    assert calls
    assert reads.count == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("cuda_graphs", [False, True])
@torch.no_grad()
def test_a_forward_synchronises_once_on_a_gpu(cuda_graphs):
    model = ff.fuse(pair("BertForSequenceClassification")[0].cuda(), cuda_graphs=cuda_graphs)
    inputs = {name: x.cuda() for name, x in batch().items()}
    for _ in range(2):
        model(**inputs)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model(**inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("device", ["cuda-emulated-upwards"], indirect=True)
@pytest.mark.parametrize("head", ["BertModel", "ViTModel"])
@pytest.mark.parametrize("needs_gradients", [False, True])
def test_a_layer_is_seven_launches(device, head, needs_gradients):
    model = pair(head)[0].bfloat16()
    layer = model.encoder.layer[0] if head == "BertModel" else model.layers[0]
    x = torch.randn(2, 9, model.config.hidden_size).bfloat16()
    launches = cuda_library.load().ff_emulator_launches
    before = launches()
    with torch.set_grad_enabled(needs_gradients), torch.profiler.profile() as profile:
        layer(x)
    names = [event.name for event in profile.events()]
    torchs = [
        name for name in names if name in ("aten::addmm", "aten::mm", "aten::add", "aten::clone")
    ]
    assert f"fusedformer::{'layer_forward' if needs_gradients else 'layers'}_cuda" in names
    assert launches() - before + len(torchs) == 7
