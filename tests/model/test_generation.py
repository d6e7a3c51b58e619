import pytest
import torch
from transformers import DynamicCache, GenerationConfig, GPT2Config, GPT2LMHeadModel

from modeling_yomind import YoMindModel
from tests.model.builders import CAPTIONS, build_tiny_model, draw_trials, perturb_weights, strip_special_tokens
from yomind.training.language import convert_gpt2_weights, load_language_model


@pytest.fixture(scope="module")
def model_pair():
    """Our model and transformers' GPT-2 with the same weights, cross-attention included."""
    model = build_tiny_model(cross_head_width=8)
    sizes = {"vocab_size": 16, "n_positions": 32, "n_embd": 16, "n_layer": 2, "n_head": 2}
    gpt2 = GPT2LMHeadModel(GPT2Config(**sizes, add_cross_attention=True, bos_token_id=0, eos_token_id=0)).eval()
    perturb_weights(gpt2)
    weights, layers = convert_gpt2_weights(gpt2), gpt2.transformer.h
    for n, layer in enumerate(layers):
        parts = {"norm": layer.ln_cross_attn, "query": layer.crossattention.q_attn, "out": layer.crossattention.c_proj}
        for name, part in parts.items():
            weights |= {
                f"blocks.{n}.cross_attention.{name}.{key}": value.t() for key, value in part.state_dict().items()
            }
    model.decoder.load_state_dict(weights)
    model.bridge.key_value.weight.data = torch.cat([layer.crossattention.c_attn.weight.T for layer in layers])
    model.bridge.key_value.bias.data = torch.cat([layer.crossattention.c_attn.bias for layer in layers])
    return model, gpt2


def test_caption_loss_matches_transformers_gpt2(model_pair):
    model, gpt2 = model_pair
    labels = torch.tensor([[3, 4, 5, 6, 0], [7, 0, -100, -100, -100]])
    output = model(draw_trials("ann", 2), "ann", labels=labels)
    for row, states, loss in zip(labels, output.last_hidden_state, output.caption_losses):
        ids = torch.tensor([[*model.prompt, *row[row >= 0]]])
        targets = ids.masked_fill(torch.arange(ids.shape[1]) < 3, -100)
        torch.testing.assert_close(loss, gpt2(ids, encoder_hidden_states=states[None], labels=targets).loss)


def test_label_outside_closed_vocabulary_costs_its_full_softmax_loss(model_pair):
    model, gpt2 = model_pair
    vocabulary, labels = torch.tensor([0, 3, 4, 7]), torch.tensor([[3, 9, 12, 0], [7, 4, 3, 0]])
    states = model(draw_trials("ann", 2), "ann").last_hidden_state
    ids = torch.cat([torch.tensor([model.prompt] * 2), labels[:, :-1]], 1)
    logits = gpt2(ids, encoder_hidden_states=states).logits[:, -4:]
    closed_logits = logits.masked_fill(~torch.isin(torch.arange(16), vocabulary), -torch.inf)
    logits = torch.where(torch.isin(labels, vocabulary)[..., None], closed_logits, logits)
    expected = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none").mean(1)
    actual = model.decoder.compute_caption_losses(model.prompt, labels, model.bridge(states, [0, 0]), vocabulary)
    torch.testing.assert_close(actual, expected)


def save_gpt2(directory, **changes):
    tokenizer = load_language_model("random", [["a red ball"]]).tokenizer
    sizes = {"vocab_size": len(tokenizer), "n_positions": 32, "n_embd": 16, "n_layer": 2, "n_head": 2}
    torch.manual_seed(0)
    gpt2 = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **changes)).eval()
    perturb_weights(gpt2)
    gpt2.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return gpt2


@pytest.mark.parametrize(
    "changes", [{}, {"activation_function": "gelu_fast"}, {"n_inner": 64}, {"reorder_and_upcast_attn": True}], ids=str
)
def test_accepted_gpt2_variant_matches_transformers_logits(changes, tmp_path):
    gpt2, ids = save_gpt2(tmp_path, **changes), torch.arange(20)[None]
    language = load_language_model(str(tmp_path), [])
    model = YoMindModel(build_tiny_model(**language.config).config)
    model.decoder.load_state_dict(language.weights, strict=False)
    states = model.decoder(ids, model.bridge(torch.zeros(1, 3, 16), [0]))
    torch.testing.assert_close(
        states @ model.decoder.get_output_weights(None).T, gpt2(ids).logits[0], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("scale_attn_by_inverse_layer_idx", True),
        ("scale_attn_weights", False),
        ("activation_function", "relu"),
        ("tie_word_embeddings", False),
        ("layer_norm_epsilon", 0.1),
        ("n_inner", 24),
    ],
)
def test_other_gpt2_variant_is_refused(key, value, tmp_path):
    save_gpt2(tmp_path, **{key: value})
    with pytest.raises(ValueError, match=key):
        load_language_model(str(tmp_path), [])


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 1},
        {"num_beams": 2},
        {"num_beams": 3},
        {"num_beams": 5, "min_new_tokens": 4},
        {"num_beams": 7, "min_new_tokens": 16, "max_new_tokens": 24},  # the cache has to grow
        {"num_beams": 3, "length_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 3, "use_cache": False},
        {"do_sample": True, "top_k": 5, "temperature": 0.7},
    ],
    ids=str,
)
def test_explicit_strategies_match_transformers_captions(model_pair, options):
    model, gpt2 = model_pair
    fmri = draw_trials("bob", 40)
    prompt, states = torch.tensor([model.prompt] * 40), model(fmri, "bob").last_hidden_state
    defaults = {"max_new_tokens": 8, "pad_token_id": 0, "attention_mask": torch.ones_like(prompt)}
    defaults |= {"length_penalty": 0.0} if options.get("num_beams", 1) > 1 else {}
    torch.manual_seed(0)
    expected = gpt2.generate(prompt, encoder_hidden_states=states, **defaults | options)[:, 3:]
    torch.manual_seed(0)
    assert strip_special_tokens(model.generate(fmri, "bob", **options)) == strip_special_tokens(expected)
    assert len({str(caption) for caption in strip_special_tokens(expected)}) > 2


def test_cached_and_uncached_states_agree():
    model = build_tiny_model()
    memory, ids = model.bridge(torch.randn(2, 3, 16), [0, 0]), torch.randint(16, (2, 6))
    cache = DynamicCache()
    steps = [model.decoder(part, memory, cache=cache).unflatten(0, part.shape) for part in ids.split([3, 1, 2], 1)]
    torch.testing.assert_close(torch.cat(steps, 1).flatten(0, 1), model.decoder(ids, memory))


@pytest.mark.parametrize("consensus", [False, True])
def test_mixed_batch_and_single_trials_agree(consensus):
    model = build_tiny_model(consensus)
    rows = [row for pair in zip(draw_trials("ann", 70), draw_trials("bob", 70).numpy()) for row in pair]
    names = ["ann", "bob"] * 70
    batched = model.generate(rows, names, return_dict_in_generate=True)
    for n in (0, 1, 2, 7, 133, 138):
        single = model.generate(rows[n], names[n], return_dict_in_generate=True)
        assert strip_special_tokens(single.sequences) == strip_special_tokens(batched.sequences[n : n + 1])
        assert single.confidence.item() == pytest.approx(batched.confidence[n].item(), abs=1e-4)
    assert len({str(caption) for caption in strip_special_tokens(batched.sequences)}) > 1
    assert batched.confidence.min() >= 0 and batched.confidence.max() <= 1


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True}])
def test_caption_bank_restricts_vocabulary(options):
    used = {token for stimulus_captions in CAPTIONS for caption in stimulus_captions for token in caption}
    assert set(build_tiny_model(True).generate(draw_trials("ann", 30), "ann", **options).flatten().tolist()) <= used | {
        0
    }


def test_length_options_count_returned_tokens_and_accept_generation_config():
    model, fmri = build_tiny_model(), draw_trials("ann")
    assert {
        len(caption) for caption in strip_special_tokens(model.generate(fmri, "ann", min_length=5, max_length=5))
    } == {4}
    from_config = model.generate(fmri, "ann", generation_config=GenerationConfig(num_beams=2, max_new_tokens=3))
    assert torch.equal(from_config, model.generate(fmri, "ann", num_beams=2, max_new_tokens=3))
    with pytest.raises(ValueError, match="num_beamz"):
        model.generate(fmri, "ann", num_beamz=2)


@pytest.mark.parametrize("consensus", [False, True])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True}], ids=str)
def test_default_length_is_capped_by_max_positions(consensus, options):
    model = build_tiny_model(consensus, max_positions=8)  # the prompt has 3 tokens, and the default length is 8
    output = model.generate(draw_trials("ann"), "ann", min_new_tokens=5, return_dict_in_generate=True, **options)
    assert {len(caption) for caption in strip_special_tokens(output.sequences)} == {5}


def test_neutral_options_keep_default_decoding():
    model, fmri = build_tiny_model(True), draw_trials("ann", 20)
    assert torch.equal(model.generate(fmri, "ann", use_cache=True, pad_token_id=0), model.generate(fmri, "ann"))
    model.generation_config.max_new_tokens = 2
    assert model.generate(fmri, "ann").shape == (20, 3)


def test_generate_ignores_dropout_and_keeps_the_training_mode():
    model = build_tiny_model(encoder_dropout=0.9)
    expected = model.generate(draw_trials("ann"), "ann")
    assert torch.equal(model.train().generate(draw_trials("ann"), "ann"), expected)
    assert model.encoder.training


@pytest.mark.parametrize(
    ("fmri", "subject", "message"),
    [
        (torch.zeros(2, 21), "ann", "21 voxels, but subject 'ann' was trained on 20"),
        (torch.zeros(2, 4, 5), "ann", "4 x 5 voxels"),
        ([torch.zeros(20), torch.zeros(20)], ["ann", "bob"], "subject 'bob' was trained on 26"),
        (torch.zeros(2, 20), "eve", "Unknown subject 'eve'; this model knows ann, bob"),
        (torch.zeros(2, 20), None, "pass subject= one of ann, bob"),
        (torch.zeros(2, 20), ["ann"], "1 subject names for 2 trials"),
        (torch.zeros(0, 20), "ann", "at least one trial"),
        (torch.zeros(3, 20).index_fill(0, torch.tensor(1), torch.nan), "ann", "first in trial 1, voxel 0"),
        (torch.full((1, 20), torch.inf), "ann", "NaN or infinite"),
    ],
)
def test_bad_input_is_refused(fmri, subject, message):
    with pytest.raises(ValueError, match=message):
        build_tiny_model().generate(fmri, subject)
