"""Two processes on gloo, each with half of a batch, train like one process with all of it."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fusedformer as ff
from conformance import kernel_calls
from fusedformer.ops import cross_entropy
from tiny_bert import batch, pair, tokens_computed

HEADS = ["BertForSequenceClassification", "BertForMaskedLM"]


def model_and_batch(head):
    torch.manual_seed(0)
    inputs = {name: torch.cat([x, batch("left")[name]]) for name, x in batch("right").items()}
    if head == "BertForMaskedLM":
        fused, stock = pair(head)
        # One real token of each sample, so that each half has as many labels.
        first = F.one_hot(inputs["attention_mask"].argmax(1), inputs["input_ids"].shape[1])
        labels = inputs["input_ids"].masked_fill(first == 0, -100)
        return (ff.fuse(fused, skip_logits=True), stock), inputs | {"labels": labels}
    return pair(head), inputs | {"labels": torch.tensor([0, 1, 1, 1, 0, 0])}


def train(model, inputs):
    optimizer = torch.optim.SGD(model.train().parameters(), 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        model(**inputs).loss.backward()
        optimizer.step()


def worker(rank, strategy, folder):
    cross_entropy._LEAST_LOGITS.clear()  # as in the tests' own process
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2
    )
    for head in HEADS:
        train_half(rank, strategy, head, folder)
    dist.destroy_process_group()


def train_half(rank, strategy, head, folder):
    (model, _), inputs = model_and_batch(head)
    if strategy == "ddp":
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    else:
        mesh = init_device_mesh("cpu", (2,))
        for module in (*model.bert.encoder.layer, model):
            wrapped = fully_shard(module, mesh=mesh)
    with kernel_calls() as calls:
        train(wrapped, {name: x.chunk(2)[rank] for name, x in inputs.items()})
    if head == "BertForMaskedLM":
        assert ("cross_entropy", (3, model.config.vocab_size)) in calls
    else:
        assert tokens_computed(calls) == (12, 14)[rank]
    weights = [p.full_tensor() if strategy == "fsdp2" else p for p in model.parameters()]
    torch.save([weight.detach() for weight in weights], folder / f"{head}{rank}.pt")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_processes_match_one(strategy, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(worker, (strategy, tmp_path), nprocs=2)
    for head in HEADS:
        (_, stock), inputs = model_and_batch(head)
        train(stock, inputs)
        for rank in range(2):
            found = torch.load(tmp_path / f"{head}{rank}.pt")
            torch.testing.assert_close(found, list(stock.parameters()))
