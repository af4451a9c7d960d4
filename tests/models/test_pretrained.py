import copy

import numpy as np
import peft
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules

import fusedformer as ff
from conformance import conform_modules, kernel_calls
from tiny_bert import tokens_computed
from tiny_models import layers_run

pytestmark = [pytest.mark.pretrained, pytest.mark.usefixtures("no_reference")]

NAME = "google-bert/bert-base-uncased"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GPT2, T5, WHISPER = "distilbert/distilgpt2", "google/flan-t5-small", "openai/whisper-tiny"
LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "Short.",
    "The capital of France is [MASK].",
    "A rather longer sentence, so that the other two need padding.",
]


@pytest.mark.parametrize("skip_padding", [None, True])
@torch.no_grad()
def test_bert_base_gives_the_same_hidden_states(skip_padding):
    stock = transformers.AutoModel.from_pretrained(NAME)
    inputs = transformers.AutoTokenizer.from_pretrained(NAME)(
        TEXTS, padding=True, return_tensors="pt"
    )
    shown = inputs["attention_mask"].bool() | (skip_padding is None)
    fused = ff.fuse(copy.deepcopy(stock), skip_padding=skip_padding)
    conform_modules(fused, stock, lambda model, _: model(**inputs).last_hidden_state[shown])


def test_a_pipeline_fills_the_mask():
    fill = transformers.pipeline("fill-mask", NAME, device="cpu")
    ff.fuse(fill)
    with kernel_calls() as calls:
        assert fill(TEXTS[1])[0]["token_str"] == "paris"
    assert [name for name, _ in calls].count("layer") == 12


def test_a_reranker_skips_padding_and_gives_the_same_scores():
    reranker = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    pairs = [("What is the capital of France?", text) for text in TEXTS]
    expected = reranker.predict(pairs, convert_to_tensor=True)
    with kernel_calls() as calls:
        scores = ff.fuse(reranker).predict(pairs, convert_to_tensor=True)
    torch.testing.assert_close(scores, expected, rtol=1e-5, atol=1e-5)
    assert tokens_computed(calls) == sum(
        len(reranker.tokenizer(*pair)["input_ids"]) for pair in pairs
    )


def real_tokens(tokenizer):
    return sum(map(len, tokenizer(TEXTS)["input_ids"]))


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("FacebookAI/roberta-base", 12),
        ("facebook/bart-base", 12),
        ("google/vit-base-patch16-224", 12),
        ("answerdotai/ModernBERT-base", 22),
        ("facebook/dinov2-small", 12),
        ("facebook/wav2vec2-base-960h", 12),
    ],
)
@torch.no_grad()
def test_hidden_states_of_other_families(name, layers):
    stock = transformers.AutoModel.from_pretrained(name)
    if stock.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.randn(1, 3, 224, 224)}
    elif stock.main_input_name == "input_values":
        inputs = {"input_values": torch.randn(1, 8000)}
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        # Longer than ModernBERT's window.
        texts = [TEXTS[0], 6 * TEXTS[2]] if layers == 22 else TEXTS
        inputs = tokenizer(texts, padding=True, return_tensors="pt")

    def run(model, convert):
        given = {key: convert(x) if x.is_floating_point() else x for key, x in inputs.items()}
        return model(**given).last_hidden_state

    fused = ff.fuse(copy.deepcopy(stock))
    with kernel_calls() as calls:
        conform_modules(fused, stock, run)
    assert len(layers_run(calls)) == layers


@pytest.mark.parametrize(
    ("task", "name", "inputs", "options"),
    [
        ("text-classification", SENTIMENT, TEXTS, {"batch_size": 3}),
        ("text-generation", GPT2, TEXTS[0], {"max_new_tokens": 8, "do_sample": False}),
        (
            "automatic-speech-recognition",
            WHISPER,
            np.sin(np.arange(16000, dtype=np.float32) ** 1.2 / 50),
            {"generate_kwargs": {"max_new_tokens": 6, "num_beams": 2, "language": "en"}},
        ),
    ],
    ids=["classify", "generate", "transcribe"],
)
def test_pipelines(task, name, inputs, options):
    run = transformers.pipeline(task, name, device="cpu")
    expected = run(inputs, **options)
    ff.fuse(run)
    with kernel_calls() as calls:
        found = run(inputs, **options)
    assert len(layers_run(calls)) >= 6
    if task == "text-classification":
        expected = [row | {"score": pytest.approx(row["score"], abs=1e-5)} for row in expected]
    assert found == expected


def language_model(name):
    auto = transformers.AutoModelForSeq2SeqLM if name == T5 else transformers.AutoModelForCausalLM
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return auto.from_pretrained(name, dtype=torch.float32), tokenizer


@pytest.mark.parametrize("name", [GPT2, T5, LLAMA])
def test_generate_gives_the_same_tokens(name):
    stock, tokenizer = language_model(name)
    fused = ff.fuse(copy.deepcopy(stock))
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")

    def generate(model, options):
        torch.manual_seed(0)
        return model.generate(**inputs, max_new_tokens=6, **options)

    for search in ({}, {"do_sample": True}, {"num_beams": 3}):
        for cache in ("dynamic", "static"):
            options = search | {"cache_implementation": cache}
            assert torch.equal(generate(fused, options), generate(stock, options)), options
    with kernel_calls() as calls:
        generate(fused, {})
    assert layers_run(calls)[-1] == len(TEXTS)
    assert name != T5 or layers_run(calls)[0] == real_tokens(tokenizer)


@pytest.mark.parametrize("name", [GPT2, pytest.param(T5, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("lora", ["none", "before fuse", "after fuse"])
def test_trainer_follows_the_unfused_losses_and_saves(name, lora, tmp_path):
    def train(fuse):
        model, tokenizer = language_model(name)
        for module in model.modules():
            for attribute in ("p", "dropout"):
                if isinstance(getattr(module, attribute, None), float):
                    setattr(module, attribute, 0.0)
        if fuse and lora != "before fuse":
            ff.fuse(model)
        if lora != "none":
            torch.manual_seed(0)
            task = "CAUSAL_LM" if name == GPT2 else "SEQ_2_SEQ_LM"
            config = peft.LoraConfig(task_type=task, fan_in_fan_out=name == GPT2)
            model = peft.get_peft_model(model, config)
        if fuse and lora == "before fuse":
            ff.fuse(model)
        batch = tokenizer(TEXTS, padding=True, padding_side="right")
        rows = [
            {"input_ids": ids, "attention_mask": mask, "labels": ids}
            for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
        ]
        settings = transformers.TrainingArguments(
            tmp_path,
            max_steps=2,
            optim="sgd",
            learning_rate=0.01 if lora == "none" else 0.3,
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, settings, train_dataset=rows)
        trainer.train()
        return model, [entry["loss"] for entry in trainer.state.log_history[:2]]

    with kernel_calls() as calls:
        model, found = train(fuse=True)
    assert "attention_backward" in dict(calls)
    assert found == pytest.approx(train(fuse=False)[1], rel=1e-4)
    assert found[1] < found[0]
    if lora == "none":
        model.save_pretrained(tmp_path)
        saved = type(model).from_pretrained(tmp_path).state_dict()
        torch.testing.assert_close(saved, model.state_dict(), rtol=0, atol=0)


@torch.no_grad()
def test_torch_compile():
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(SENTIMENT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SENTIMENT)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    torch.compiler.reset()
    compiled = torch.compile(ff.fuse(copy.deepcopy(stock)), fullgraph=True)
    compiled(**inputs)
    with kernel_calls() as calls:
        logits = compiled(**inputs).logits
    assert len(layers_run(calls)) == 6
    torch.testing.assert_close(logits, stock(**inputs).logits)


@pytest.mark.parametrize("name", [MINILM, "sentence-transformers/all-mpnet-base-v2"])
def test_encode_skips_padding_unless_it_can_be_seen(name):
    stock = SentenceTransformer(name, device="cpu")
    fused = ff.fuse(copy.deepcopy(stock))

    def tokens_in_first_layer(call):
        with kernel_calls() as calls:
            found = call(fused)
        torch.testing.assert_close(found, call(stock), rtol=1e-4, atol=1e-5)
        return layers_run(calls)[0]

    def every_token(model):
        return [row["token_embeddings"] for row in model.encode(TEXTS, output_value=None)]

    padded = stock.preprocess(TEXTS)["input_ids"].numel()
    assert tokens_in_first_layer(lambda model: model.encode(TEXTS)) == real_tokens(stock.tokenizer)
    assert tokens_in_first_layer(every_token) == padded
    assert "padding is skipped in encode" in ff.explain(fused)
    fused[0].register_forward_hook(lambda *_: None)
    assert tokens_in_first_layer(lambda model: model.encode(TEXTS)) == padded


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("mode", ["cls", "max", "lasttoken", "weightedmean"])
def test_encode_with_other_pooling(mode, side):
    model = SentenceTransformer(MINILM, device="cpu")
    model[1], model.tokenizer.padding_side = modules.Pooling(384, mode), side
    expected = model.encode(TEXTS)
    with kernel_calls() as calls:
        torch.testing.assert_close(ff.fuse(model).encode(TEXTS), expected)
    assert (layers_run(calls)[-1] == len(TEXTS)) == (
        mode == "lasttoken" or (mode, side) == ("cls", "right")
    )


def test_a_sentence_encoder_trains_and_saves(tmp_path):
    def train(model):
        loss = losses.MultipleNegativesRankingLoss(model.eval())  # without dropout
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for _ in range(3):
            optimizer.zero_grad()
            loss([model.preprocess(TEXTS), model.preprocess(TEXTS[::-1])], None).backward()
            optimizer.step()
        return model.encode(TEXTS)

    stock = SentenceTransformer(MINILM, device="cpu")
    fused, before = ff.fuse(copy.deepcopy(stock)), stock.encode(TEXTS)
    with kernel_calls() as calls:
        after = train(fused)
    assert "attention_backward" in dict(calls)
    assert abs(after - before).max() > 1e-3
    torch.testing.assert_close(after, train(stock))
    fused.save_pretrained(str(tmp_path), create_model_card=False)
    assert not any("fusedformer" in path.read_text() for path in tmp_path.glob("*config*.json"))
    torch.testing.assert_close(
        SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS), after
    )
