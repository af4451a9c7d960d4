"""Encoders replayed from graphs: real ones on a GPU, and a stand-in's on a CPU."""

import copy
import gc
import pickle
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusedformer as ff
from fusedformer.cli.check_graphs import replays_exactly
from fusedformer.models.graphs import cache as graphs
from fusedformer.models.graphs.buckets import MOST_TOKENS, place
from host_recorder import HostRecorder
from tiny_models import pair

CLASSIFIER = "BertForSequenceClassification"


@pytest.fixture(params=["cpu", "gpu"])
def where(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(graphs, "Recorder", HostRecorder)
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with torch.no_grad():
        yield "cpu" if request.param == "cpu" else "cuda"


def models(where, head=CLASSIFIER, skip_padding=None):
    fused, stock = (model.to(where) for model in pair(head))
    return ff.fuse(fused, skip_padding=skip_padding, cuda_graphs=True), stock


def batch(lengths, device):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(3, 50, mask.shape) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def recorded(model):
    return sum(map(int, re.findall(r"(\d+) are recorded", ff.explain(model))))


def assert_agree(fused, stock, inputs):
    """Three calls: one that notes the weights, one that records, and one that only replays."""
    expected = stock(**inputs)[0]
    close = 1e-4 if expected.dtype == torch.float32 else 1e-2
    for _ in range(3):
        torch.testing.assert_close(fused(**inputs)[0], expected, rtol=close, atol=close)


@given(st.lists(st.integers(1, 700), min_size=1, max_size=40))
def test_a_batch_lies_whole_in_its_bucket(lengths):
    if (placement := place(lengths)) is None:
        assert sum(lengths) > MOST_TOKENS
        return
    bucket, offsets, first = placement
    steps = torch.tensor(offsets).diff().tolist()
    assert (offsets[first], offsets[-1], len(steps)) == (0, bucket.tokens, bucket.sequences)
    assert steps[first : first + len(lengths)] == lengths
    assert max(steps) <= bucket.longest
    assert offsets[-2] < bucket.tokens <= max(16, 2 * sum(lengths))


def test_ragged_batches_share_a_few_buckets():
    assert len({place([length]).bucket for length in range(1, 513)}) == 7
    assert len({place(torch.randint(11, 60, (32,)).tolist()).bucket for _ in range(500)}) <= 5


@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert", "MPNet", "Electra", "Albert"])
def test_one_graph_serves_other_lengths_and_batch_sizes(where, family):
    fused, stock = models(where, f"{family}ForSequenceClassification")
    for lengths in ([9, 3, 20], [17, 1], [5, 5, 4, 5], [2, 30]):
        assert_agree(fused, stock, batch(lengths, where))
    assert recorded(fused) == 1
    assert "CUDA graphs are on, and 1 are recorded" in ff.explain(fused)


@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert", "Electra", "Albert"])
@pytest.mark.parametrize("head", ["Model", "ForSequenceClassification", "ForMaskedLM"])
def test_without_padding_one_graph_holds_the_embeddings_too(where, family, head):
    fused, stock = models(where, family + head)
    assert_agree(fused, stock, batch([9], where))
    inputs = batch([9], where)
    expected = stock(**inputs)
    with torch.profiler.profile() as profile:
        found = fused(**inputs)
    assert where == "cpu" or not any("embedding" in event.name for event in profile.events())
    assert (type(found), found.keys()) == (type(expected), expected.keys())
    torch.testing.assert_close(found.to_tuple(), expected.to_tuple(), rtol=1e-4, atol=1e-4)
    assert_agree(fused, stock, {"input_ids": inputs["input_ids"]})
    assert recorded(fused) == 1
    assert not any(len(x.graphs()) for x in fused.modules() if hasattr(x, "graphs"))


OUTER_CHANGES = {
    "new memory": lambda bert: setattr(
        bert.pooler.dense.weight, "data", -bert.pooler.dense.weight.data
    ),
    "new buffer": lambda bert: setattr(
        bert.embeddings, "position_ids", bert.embeddings.position_ids.roll(3)
    ),
    "eps": lambda bert: setattr(bert.embeddings.LayerNorm, "eps", 0.5),
    "hook": lambda bert: bert.embeddings.register_forward_hook(lambda _, x, out: -out),
    "dropout": lambda bert: setattr(bert.embeddings.dropout.train(), "p", 1.0),
}


@pytest.mark.parametrize("change", OUTER_CHANGES)
def test_a_change_around_the_encoder_is_noticed(where, change):
    fused, stock = models(where)
    assert_agree(fused, stock, inputs := batch([6], where))
    before = stock(**inputs).logits
    for model in (fused, stock):
        OUTER_CHANGES[change](model.bert)
    assert (stock(**inputs).logits - before).abs().max() > 1e-3
    assert_agree(fused, stock, inputs)


def test_a_hook_on_alberts_first_projection_runs_at_each_call(where):
    (fused, stock), calls = models(where, "AlbertModel"), []
    fused.encoder.embedding_hidden_mapping_in.register_forward_hook(lambda *_: calls.append(1))
    assert_agree(fused, stock, batch([6], where))
    assert len(calls) == 3


@pytest.mark.parametrize("name", ["token_type_ids", "position_ids"])
def test_a_whole_models_graph_reads_every_input(where, name):
    fused, stock = models(where, "BertModel")
    inputs = batch([8, 8], where)
    assert_agree(fused, stock, inputs)
    for _ in range(2):
        assert_agree(fused, stock, inputs | {name: torch.randint(2, (2, 8), device=where)})
    assert_agree(fused, stock, inputs | {"return_dict": False})
    assert type(fused(**inputs, return_dict=False)) is tuple


def test_hidden_states_with_and_without_padding(where):
    fused, stock = models(where, "BertModel")
    assert_agree(fused, stock, batch([7, 4], where))  # the caller can see the padding
    assert recorded(fused) == 0
    assert_agree(fused, stock, batch([7, 7], where))
    assert recorded(fused) == 1
    ff.fuse(fused, skip_padding=True, cuda_graphs=True)
    assert_agree(fused, ff.fuse(stock, skip_padding=True, cuda_graphs=False), batch([7, 4], where))
    assert (recorded(fused), recorded(stock)) == (1, 0)


def test_a_later_call_leaves_a_result_alone(where):
    fused, stock = models(where, "BertModel")
    batches = [batch([16], where) for _ in range(4)]
    with torch.inference_mode():
        results = [fused(**inputs) for inputs in batches[:2]]
    results += [fused(**inputs) for inputs in batches[2:]]
    assert recorded(fused) == 1
    for inputs, result in zip(batches, results, strict=True):
        torch.testing.assert_close(result[0], stock(**inputs)[0], rtol=1e-4, atol=1e-4)
    assert not results[-1][0].is_inference()


def test_nan_from_an_earlier_call_reaches_no_later_one(where):
    fused, stock = models(where)
    for _ in range(2):
        fused(inputs_embeds=torch.full((1, 16, fused.config.hidden_size), torch.nan, device=where))
    assert_agree(fused, stock, batch([3, 4], where))
    assert recorded(fused) == 1


class Negated(torch.nn.Linear):
    def forward(self, x):
        return -super().forward(x)


CHANGES = {
    "new values": lambda layer: layer.output.dense.weight.data.mul_(-2),
    "new memory": lambda layer: setattr(
        layer.output.dense.weight, "data", -layer.output.dense.weight.data
    ),
    "new strides": lambda layer: setattr(
        layer.attention.self.key.weight, "data", layer.attention.self.key.weight.data.t()
    ),
    "new parameter": lambda layer: setattr(
        layer.output.dense, "bias", torch.nn.Parameter(layer.output.dense.bias * 3)
    ),
    "no bias": lambda layer: setattr(layer.output.dense, "bias", None),
    "eps": lambda layer: setattr(layer.output.LayerNorm, "eps", 0.5),
    "scale": lambda layer: setattr(layer.attention.self, "scaling", 2.0),
    "activation": lambda layer: setattr(layer.intermediate, "intermediate_act_fn", torch.nn.Tanh()),
    "class": lambda layer: setattr(layer.output.dense, "__class__", Negated),
    "hook": lambda layer: layer.output.dense.register_forward_hook(lambda _, x, out: -out),
    "dropout": lambda layer: setattr(layer.output.dropout.train(), "p", 1.0),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("lengths", [[6, 3], [6]], ids=["layers", "whole"])
def test_a_change_after_the_capture_is_noticed(where, change, lengths):
    fused, stock = models(where)
    inputs = batch(lengths, where)
    assert_agree(fused, stock, inputs)
    before = stock(**inputs).logits
    for model in (fused, stock):
        CHANGES[change](model.bert.encoder.layer[0])
    assert (stock(**inputs).logits - before).abs().max() > 1e-3
    assert_agree(fused, stock, inputs)


def test_other_layers_and_another_dtype_are_noticed(where):
    fused, stock = models(where)
    inputs = batch([6, 3], where)
    for change in (
        lambda m: m,
        lambda m: m.bert.encoder.layer.pop(0),
        lambda m: m.bert.encoder.layer.append(m.bert.encoder.layer[0]),
        lambda m: m.half(),
    ):
        change(fused), change(stock)
        assert_agree(fused, stock, inputs)
        assert recorded(fused) == 1


@pytest.mark.parametrize("context", ["gradients", "autocast", "hidden states", "left padding"])
def test_what_a_graph_cannot_do_runs_without_one(where, context):
    fused, _ = models(where)
    inputs = batch([6, 3], where)
    if context == "left padding":
        inputs = {name: x.flip(1) for name, x in inputs.items()}
    manager = {"gradients": torch.enable_grad(), "autocast": torch.autocast(where)}
    with manager.get(context, nullcontext()):
        for _ in range(3):
            fused(**inputs, output_hidden_states=context == "hidden states")
    assert recorded(fused) == 0


def test_the_number_of_graphs_is_bounded(where, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 2)
    fused, stock = models(where)
    for length in (9, 20, 40, 70):
        assert_agree(fused, stock, batch([length, 1], where))
    assert recorded(fused) == 2


def test_threads_and_streams_share_a_model(where):
    fused, stock = models(where)
    batches = [batch([10 + index % 20, 9], where) for index in range(40)]

    @torch.no_grad()
    def run(inputs):
        if where == "cpu":
            return fused(**inputs).logits
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            logits = fused(**inputs).logits
        stream.synchronize()
        return logits

    expected = [stock(**inputs).logits.cpu() for inputs in batches]
    with ThreadPoolExecutor(4) as pool:
        found = [logits.cpu() for logits in pool.map(run, batches)]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert recorded(fused) == 2


def test_copies_have_their_own_graphs_and_none_keeps_a_model_alive(where):
    fused, stock = models(where)
    inputs = batch([6, 3], where)
    assert_agree(fused, stock, inputs)
    for other in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert recorded(other) == 0
        assert_agree(other, stock, inputs)
    assert recorded(ff.fuse(ff.unfuse(other))) == 0
    encoder = weakref.ref(fused.bert.encoder)
    del fused
    gc.collect()
    assert encoder() is None


def test_a_hook_that_refers_to_its_model_does_not_keep_it_alive(where):
    fused, stock = models(where)
    assert_agree(fused, stock, inputs := batch([6, 3], where))
    fused.bert.encoder.layer[0].register_forward_hook(lambda *_, model=fused: None)
    assert_agree(fused, stock, inputs)
    assert recorded(fused) == 0
    encoder = weakref.ref(fused.bert.encoder)
    del fused
    gc.collect()
    assert encoder() is None


def test_under_torch_compile(where):
    fused, stock = models(where)
    torch.compiler.reset()
    assert_agree(
        torch.compile(fused, fullgraph=True, backend="aot_eager"), stock, batch([6, 3], where)
    )
    assert recorded(fused) == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@torch.no_grad()
def test_inside_a_callers_own_capture_on_a_gpu():
    fused, stock = models("cuda")
    inputs, later = batch([6, 3], "cuda"), batch([2, 6], "cuda")
    assert_agree(fused, stock, inputs)
    ff.fuse(fused, skip_padding=False, cuda_graphs=True)(**inputs)  # compiles the padded kernels
    ff.fuse(fused, cuda_graphs=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = fused(**inputs).logits
    for name, x in inputs.items():
        x.copy_(later[name])
    graph.replay()
    torch.testing.assert_close(logits, stock(**later).logits, rtol=1e-4, atol=1e-4)


def test_graphs_are_off_by_default(where):
    fused, stock = (model.to(where) for model in pair(CLASSIFIER))
    assert_agree(fused, stock, batch([6, 3], where))
    assert recorded(fused) == 0


def test_the_command_lines_check_of_graphs(where, monkeypatch):
    assert replays_exactly(torch.device(where), torch.float16)
    monkeypatch.setattr(
        graphs, "_fill", lambda buffers, inputs: [buffers[0], buffers[1].copy_(inputs[1])]
    )
    assert not replays_exactly(torch.device(where), torch.float16)
