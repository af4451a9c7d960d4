"""Every family gives the answers that it gave before, on the kernels."""

import copy
import io
import pickle
import re
from unittest.mock import patch

import peft
import pytest
import torch
import transformers

import fusedformer as ff
from conformance import conform_modules, heavy, kernel_calls
from fusedformer.layers.chain import Chain
from fusedformer.models.fused_module import FusedModule
from fusedformer.models.layer import FusedLayer
from tiny_models import HEADS, check, inputs_for, layers_run, pair, tensors, tokens_in_layers

GENERATORS = [
    "GPT2LMHeadModel",
    "BartForConditionalGeneration",
    "T5ForConditionalGeneration",
    "WhisperForConditionalGeneration",
]
CLASSIFIERS = [
    f"{prefix}ForSequenceClassification" for prefix in ("Roberta", "DistilBert", "MPNet", "Electra")
]
DECODERS = ["LlamaForCausalLM", "Gemma3ForCausalLM"]
# Each has a step that none of the above has.
UNUSUAL = [
    *(f"{x}ForSequenceClassification" for x in ("ModernBert", "DebertaV2", "Albert")),
    "Dinov2ForImageClassification",
    "Wav2Vec2ForCTC",
    DECODERS[1],
]
ONE_OF_EACH = [*CLASSIFIERS[:3], "ViTForImageClassification", *GENERATORS, *UNUSUAL]


@pytest.mark.parametrize("head", HEADS)
def test_every_head(head, no_reference):
    fused, stock = pair(head)
    layers = sum(isinstance(module, FusedLayer) for module in fused.modules())
    assert len(tokens_in_layers(fused)) == (2 * layers if "Albert" in head else layers) >= 2
    assert not re.search("not fused|left to", ff.explain(fused))
    check(fused, stock)


@pytest.mark.parametrize("kind", ["none", "left", "middle", "empty sample"])
@pytest.mark.parametrize(
    "head",
    ["MPNetModel", *CLASSIFIERS[1:3], *GENERATORS[:3], *UNUSUAL[1:3], "CLIPModel", "SiglipModel"],
)
def test_masks(head, kind):
    check(*pair(head), kind)


@pytest.mark.parametrize("head", [CLASSIFIERS[2], GENERATORS[0], heavy(GENERATORS[2])])
def test_every_backend_and_dtype(head, device, dtype):
    check(*(model.to(device, dtype) for model in pair(head)))


@pytest.mark.parametrize("head", ONE_OF_EACH)
def test_hidden_states_and_attention_weights(head):
    fused, stock = pair(head, attn_implementation="eager")
    check(fused, stock, "left", output_hidden_states=True, output_attentions=True)
    check(fused, stock, "left", output_hidden_states=True, return_dict=False)
    assert tokens_in_layers(fused, output_hidden_states=True)


@pytest.mark.parametrize("head", ONE_OF_EACH)
@pytest.mark.parametrize("output", ["output_hidden_states", "output_attentions"])
@torch.no_grad()
def test_outputs_that_the_config_asks_for(head, output):
    models = pair(head, attn_implementation="eager", **{output: True})
    conform_modules(*models, lambda model, to: tensors(model(**inputs_for(model, "right", to))))


@pytest.mark.parametrize(
    ("head", "config"),
    [
        ("GPT2Model", {"scale_attn_by_inverse_layer_idx": True}),
        ("GPT2Model", {"scale_attn_weights": False, "activation_function": "mish"}),
        ("GPT2Model", {"attn_implementation": "eager"}),
        ("GPT2Model", {"use_cache": False}),
        ("GPT2Model", {"is_causal": False}),
        ("T5Model", {"feed_forward_proj": "relu"}),
        ("T5Model", {"feed_forward_proj": "gated-mish", "relative_attention_num_buckets": 8}),
        ("ViTModel", {"qkv_bias": False}),
        ("ElectraForMultipleChoice", {"summary_type": "mean"}),
        ("RobertaForCausalLM", {"is_decoder": True}),
        ("RobertaForSequenceClassification", {"is_decoder": True}),
        ("AlbertModel", {"num_hidden_layers": 4, "num_hidden_groups": 2, "inner_group_num": 2}),
        ("DebertaV2Model", {"share_att_key": False, "position_buckets": -1}),
        ("DebertaV2Model", {"pos_att_type": ["c2p"]}),
        ("DebertaV2ForSequenceClassification", {"relative_attention": False}),
        ("DebertaV2ForSequenceClassification", {"conv_kernel_size": 3}),
        ("Dinov2Model", {"use_swiglu_ffn": True, "drop_path_rate": 0.5}),
        ("Gemma3TextModel", {"use_bidirectional_attention": True}),
        ("Gemma3TextModel", {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"}),
        ("LlamaModel", {"attention_bias": True, "mlp_bias": True}),
        ("ModernBertModel", {"attention_bias": True, "mlp_bias": True, "norm_bias": True}),
        ("Wav2Vec2Model", {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}),
        ("Wav2Vec2Model", {"do_stable_layer_norm": True, "adapter_attn_dim": 4}),
    ],
)
@pytest.mark.parametrize("kind", ["none", "right"])
def test_configs(head, config, kind):
    check(*pair(head, **config), kind)


def test_causality_from_the_config_is_kept_when_padding_is_skipped():
    fused, stock = pair("GPT2Model", skip_padding=True, is_causal=False)
    check(fused, stock, "none")
    assert "is_causal is set to False" in ff.explain(fused)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_bias_that_a_family_does_not_declare_is_left_to_transformers(implementation):
    models = pair(CLASSIFIERS[0], attn_implementation=implementation)
    bias = torch.randn(1, 4, 6, 6)
    torch.testing.assert_close(*(m(**inputs_for(m), position_bias=bias).logits for m in models))


def test_an_unknown_cache_is_left_to_transformers():
    class Halving(transformers.DynamicCache):
        def update(self, key, value, *args, **kwargs):
            return super().update(key, value / 2, *args, **kwargs)

    fused, stock = pair("GPT2Model")
    assert not tokens_in_layers(fused, past_key_values=Halving())
    outputs = [model(**inputs_for(model), past_key_values=Halving()) for model in (fused, stock)]
    assert torch.equal(outputs[0][0], outputs[1][0])


def test_an_unknown_way_of_collecting_outputs_leaves_layers_unfused(monkeypatch):
    monkeypatch.delattr("transformers.utils.output_capturing._active_collector")
    assert "collects its outputs in an unknown way" in ff.explain(pair("GPT2Model")[0])


def test_gpt2_with_upcast_attention():
    models = pair("GPT2Model", reorder_and_upcast_attn=True, attn_implementation="eager")
    torch.testing.assert_close(*(model(**inputs_for(model))[0] for model in models))


def test_a_pickle_that_names_the_family_loads():
    class NamingFamilies(pickle.Pickler):
        def reducer_override(self, value):
            if not isinstance(value, FusedModule):
                return NotImplemented
            rebuild, arguments, state = value.__reduce_ex__(2)
            return rebuild, (*arguments, "BERT"), state

    fused, stock = pair("BertForMaskedLM")
    NamingFamilies(file := io.BytesIO()).dump(fused)
    loaded = pickle.loads(file.getvalue())
    assert [type(m) for m in loaded.modules()] == [type(m) for m in fused.modules()]
    check(loaded, stock)


def test_a_vocabulary_projection_can_be_resized_and_fused_again():
    fused, _ = pair("T5ForConditionalGeneration")
    fused.resize_token_embeddings(64)
    assert fused(**inputs_for(fused)).logits.shape == (3, 4, 64)
    assert "  lm_head: fused" in ff.explain(ff.fuse(fused))


def test_gpt2_with_cross_attention():
    memory, shown = torch.randn(3, 4, 32), torch.ones(3, 4).tril(1)

    def run(model, convert):
        source = {"encoder_hidden_states": convert(memory), "encoder_attention_mask": shown}
        return tensors(model(**inputs_for(model), **source))

    conform_modules(*pair("GPT2Model", add_cross_attention=True), run)


@pytest.mark.parametrize("head", ONE_OF_EACH)
def test_each_dropout_is_in_its_place(head):
    config = pair(head)[1].config.to_dict()
    names = [
        n for n, x in config.items() if re.search("(?<!layer)drop(?!_path)", n) and x is not None
    ]
    assert len(names) >= 1
    for name in names:
        models = pair(head, **dict.fromkeys(names, 0.0) | {name: 1.0})
        outputs = [tensors(model.train()(**inputs_for(model))) for model in models]
        torch.testing.assert_close(*outputs, msg=name)


def test_a_dropped_path_is_the_models_own():
    def run(model):
        torch.manual_seed(3)
        return model.train()(**inputs_for(model))[0]

    torch.testing.assert_close(*map(run, pair("Dinov2Model", drop_path_rate=0.5)))


@pytest.mark.parametrize("overflows", [False, True])
def test_float16_t5_keeps_its_float32_product_and_its_clamps(overflows, tmp_path):
    pair("T5Model")[1].save_pretrained(tmp_path)
    stock = type(pair("T5Model")[1]).from_pretrained(tmp_path, dtype=torch.float16)
    assert stock.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    if overflows:
        stock.encoder.block[0].layer[0].SelfAttention.o.weight.data[0] = 6e4
    check(ff.fuse(copy.deepcopy(stock)), stock)


@pytest.mark.parametrize("head", ONE_OF_EACH)
def test_autocast(head):
    def run(model, convert):
        with torch.autocast("cpu", torch.bfloat16):
            return model(**inputs_for(model, "right", convert)).logits

    conform_modules(*pair(head), run)


@pytest.mark.parametrize("head", [*CLASSIFIERS, *UNUSUAL[:3], "XLMRobertaForMultipleChoice"])
def test_a_classifier_skips_padding_and_has_one_query_in_its_last_layer(head):
    assert tokens_in_layers(pair(head)[0]) == [12, 3]
    assert tokens_in_layers(pair(head, skip_padding=False)[0]) == [18, 18]


def test_an_image_classifier_has_one_query_in_its_last_layer():
    fused, _ = pair("ViTForImageClassification")
    assert tokens_in_layers(fused) == [15, 3]
    assert tokens_in_layers(fused.vit) == [15, 15]
    assert "vit: its last layer computes only the first token" in ff.explain(fused)


def test_a_replaced_classifier_gets_every_position():
    class MeanPooling(torch.nn.Module):
        def forward(self, x):
            return x.mean(1)

    models = pair("RobertaForSequenceClassification")
    for model in models:
        model.classifier = MeanPooling()
    check(*models)


@pytest.mark.parametrize("kind", ["right", "left", "middle"])
@pytest.mark.parametrize("hidden_states", [False, True])
@pytest.mark.parametrize("head", ["MPNetModel", "T5EncoderModel", "GPT2Model"])
def test_skip_padding_keeps_real_tokens_and_zeros_the_rest(head, hidden_states, kind):
    fused, stock = pair(head, skip_padding=True)
    real = inputs_for(fused, kind)["attention_mask"].bool()
    kept = real.clone()
    if head != "T5EncoderModel":
        kept[:, -1 if head == "GPT2Model" else 0] = True

    def states(out):
        return [out.last_hidden_state, *(out.hidden_states or ())]

    options = {"output_hidden_states": hidden_states}
    assert tokens_in_layers(fused, kind, **options) == [kept.sum()] * 2
    assert not any(x[~kept].any() for x in states(fused(**inputs_for(fused, kind), **options)))
    check(fused, stock, kind, lambda out: [x[kept] for x in states(out)], **options)


@pytest.mark.parametrize("head", GENERATORS[1:3])
def test_skip_padding_in_source_and_target(head):
    fused, stock = pair(head, skip_padding=True)
    shown = torch.tensor([[1, 1, 1, 1], [1, 0, 0, 1], [0, 1, 1, 1]])
    assert tokens_in_layers(fused, decoder_attention_mask=shown) == [12, 12, 9, 9]
    check(fused, stock, "right", lambda out: out.logits[shown > 0], decoder_attention_mask=shown)


def generate(model, kind="left", **options):
    inputs = inputs_for(model, kind)
    inputs.pop("decoder_input_ids", None)
    torch.manual_seed(1)
    return model.generate(**inputs, max_new_tokens=5, min_new_tokens=5, **options)


@pytest.mark.parametrize("head", [*GENERATORS, *DECODERS, "M2M100ForConditionalGeneration"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("search", [{}, {"do_sample": True}, {"num_beams": 3}], ids=str)
def test_generate(head, cache, search, no_reference):
    fused, stock = pair(head)
    options = search | {"cache_implementation": cache}
    with kernel_calls() as calls:
        tokens = generate(fused, **options)
    assert torch.equal(tokens, generate(stock, **options))
    # One product a weight and step, on the rows of all samples and beams together.
    assert layers_run(calls)[-8:] == [3 * search.get("num_beams", 1)] * 8
    options |= {"return_dict_in_generate": True, "output_logits": True}
    logits = [generate(model, **options)["logits"] for model in (fused, stock)]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("head", [*GENERATORS[:3], *DECODERS])
@pytest.mark.parametrize("kind", ["none", "left"])
def test_generate_without_a_cache_or_with_skip_padding(head, kind):
    fused, stock = pair(head, skip_padding=True)
    for options in ({}, {"use_cache": False}):
        assert torch.equal(generate(fused, kind, **options), generate(stock, kind, **options))


@pytest.mark.parametrize("head", GENERATORS[:3])
def test_several_tokens_after_a_cache_see_all_earlier_ones(head):
    def run(model, _):
        inputs = inputs_for(model, "none")
        name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
        ids = inputs.pop(name)
        cache = model(**inputs | {name: ids[:, :2], "attention_mask": None})[1]
        return model(**inputs, **{name: ids[:, 2:]}, past_key_values=cache).logits

    conform_modules(*pair(head), run)


@pytest.mark.parametrize("head", GENERATORS[1:3])
@pytest.mark.parametrize("kind", ["right", "left", "middle", "empty sample"])
def test_generate_skips_source_padding_unless_it_can_be_seen(head, kind):
    fused, stock = pair(head)

    def source_tokens(**options):
        with kernel_calls() as calls:
            out = generate(fused, kind, **options)
        torch.testing.assert_close(tensors(out), tensors(generate(stock, kind, **options)))
        return layers_run(calls)[0]

    assert torch.equal(generate(fused, kind), generate(stock, kind))
    real = inputs_for(fused, kind)["attention_mask"].sum()
    assert source_tokens() == (18 if kind == "empty sample" else real)
    assert source_tokens(return_dict_in_generate=True) == 18
    fused.get_decoder().register_forward_hook(lambda *_: None)
    assert source_tokens() == 18


@pytest.mark.parametrize("head", [*CLASSIFIERS[:3], *GENERATORS, *UNUSUAL[:2], *DECODERS])
@pytest.mark.parametrize("fuse_first", [False, True])
def test_lora_keeps_attention_norms_and_the_padding_skip(head, fuse_first):
    def adapt(model):
        torch.manual_seed(2)
        config = peft.LoraConfig(
            task_type="SEQ_CLS" if head in CLASSIFIERS else None,
            target_modules="all-linear",
            init_lora_weights=False,
            fan_in_fan_out=head == "GPT2LMHeadModel",
        )
        return peft.get_peft_model(model, config).eval()

    fused, stock = pair(head)
    inputs = inputs_for(stock)
    fused = adapt(fused) if fuse_first else ff.fuse(adapt(ff.unfuse(fused)))
    with kernel_calls() as calls:
        fused(**inputs)
    attended = [shape for name, shape in calls if name.startswith("attention")]
    assert len(attended) >= 2
    norms = 3 if head.startswith("ModernBert") else 4  # its first attention has none
    assert sum(name.startswith("add_norm") for name, _ in calls) >= norms
    assert head not in CLASSIFIERS or attended[0] == (12, 4, 8)
    check(fused, adapt(stock), select=lambda out: out.logits)


@pytest.mark.parametrize(
    "head", ["ViTForImageClassification", CLASSIFIERS[2], *GENERATORS[::2], *UNUSUAL]
)
@torch.no_grad()
def test_a_hook_anywhere_sees_what_it_saw_before(head):
    models = pair(head)

    def observe(model, path):
        seen = []
        with model.get_submodule(path).register_forward_hook(
            lambda _, args, out: seen.append(tensors(out)[0])
        ):
            return model(**inputs_for(model)).logits, seen

    for path, _ in models[1].named_modules():
        torch.testing.assert_close(*(observe(model, path) for model in models), msg=path)


@pytest.mark.parametrize("head", [*GENERATORS, UNUSUAL[0], DECODERS[1]])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing(head, use_reentrant):
    def gradients(model):
        torch.manual_seed(1)
        model.train()(**inputs_for(model), use_cache=False).logits.square().mean().backward()
        return [p.grad for p in model.parameters()]

    plain, _ = pair(head, skip_padding=True)
    model = copy.deepcopy(plain)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    with kernel_calls() as calls:
        found = gradients(model)
    with kernel_calls() as plain_calls:
        torch.testing.assert_close(found, gradients(plain))
    assert len(layers_run(calls)) == 2 * len(layers_run(plain_calls))


@pytest.mark.parametrize("head", [*CLASSIFIERS[:3], "GPT2LMHeadModel", "T5Model", "LlamaModel"])
def test_training_hands_over_whole_stacks_as_inference_does(head):
    def chains(model):
        with patch.object(Chain, "run", autospec=True, side_effect=Chain.run) as run:
            model(**inputs_for(model))
        return [len(call.args[0].layers) for call in run.call_args_list]

    model = pair(head)[0]
    assert chains(model.train()) == chains(model.eval()) != []


@pytest.mark.parametrize("head", [x for x in ONE_OF_EACH if "Wav" not in x])  # never pickled
def test_copies_checkpoints_and_unfuse(head, tmp_path):
    fused, stock = pair(head)
    assert tokens_in_layers(pickle.loads(pickle.dumps(fused))) == tokens_in_layers(fused)
    fused.save_pretrained(tmp_path)
    loaded = type(stock).from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert loaded.config.architectures == [head]
    assert [type(m) for m in ff.unfuse(fused).modules()] == [type(m) for m in stock.modules()]


@pytest.mark.parametrize(
    "head", [CLASSIFIERS[2], "ViTForImageClassification", *GENERATORS[:3], UNUSUAL[0], DECODERS[1]]
)
def test_compile(head):
    fused, stock = pair(head)
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for kind in ("right", "left"):
        # torch 2.11 cannot trace how transformers makes an encoder-decoder's cache.
        inputs = inputs_for(fused, kind) | {"use_cache": not fused.config.is_encoder_decoder}
        torch.testing.assert_close(compiled(**inputs).logits, stock(**inputs).logits)
    (graph,) = graphs
    assert "fusedformer.attention" in graph.code


@pytest.mark.parametrize("head", CLASSIFIERS[:1] + GENERATORS[2:3])
def test_layers_compiled_one_by_one(head):
    fused, stock = pair(head)
    torch.compiler.reset()
    for module in fused.modules():
        if isinstance(module, FusedLayer):
            module.compile(backend="eager", fullgraph=True)
    torch.testing.assert_close(*(model(**inputs_for(model)).logits for model in (fused, stock)))


def test_a_class_derived_from_a_fused_one_still_runs():
    """FSDP derives one, under another name, for each module that it shards."""
    fused, stock = pair("BertModel")
    for module in fused.modules():
        if isinstance(module, FusedModule):
            module.__class__ = type(f"Wrapped{type(module).__name__}", (type(module),), {})
    check(fused, stock)
