"""The decoder's mixture over training stimuli, against a loop that follows its formula."""

import itertools
import math

import pytest
import torch

from modeling_yomind.mixture import CONTEXT_LENGTH
from tests.model.builders import CAPTIONS, build_tiny_model, draw_trials, strip_special_tokens

EOS = 0


def build_model(**changes):
    return build_tiny_model(True, **{"mixture_neighbors": 3} | changes)


def count_matching_tokens(first, second):
    pairs = list(zip(reversed([EOS, *first]), reversed([EOS, *second])))[:CONTEXT_LENGTH]
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


@torch.no_grad()
def compute_expected_probability(model, fmri, caption, excluded_stimulus=None):
    features, vocabulary = model.compute_features(fmri, "ann"), model.get_vocabulary(len(CAPTIONS))
    states = model.encoder(features)
    logits = model.bank(features, states, len(CAPTIONS), model.inputs[0].log_sharpness)[0]
    if excluded_stimulus is not None:
        logits[excluded_stimulus] = -torch.inf
    hidden = model.decoder(torch.tensor([model.prompt + caption]), model.bridge(states, [0]))
    distributions = (hidden[len(model.prompt) - 1 :] @ model.decoder.tokens.weight[vocabulary].T).softmax(1)
    intercepts, slopes = model.bank.copy_coefficients.view(2, -1).tolist()
    neighbors, total = logits.topk(3), 0.0
    for stimulus, probability in zip(neighbors.indices, neighbors.values.softmax(0).tolist()):
        for step, token in enumerate([*caption, EOS]):
            weights = dict(zip(vocabulary.tolist(), distributions[step].tolist()))
            q = dict(weights)
            for source in CAPTIONS[stimulus]:
                for index, candidate in enumerate([*source, EOS]):
                    match = count_matching_tokens(source[:index], caption[:step])
                    weights[candidate] += (
                        math.exp(intercepts[match]) * q[candidate] ** slopes[match] / len(CAPTIONS[stimulus])
                    )
            probability *= weights[token] / sum(weights.values())
        total += probability
    return total


@pytest.mark.parametrize("excluded_stimulus", [None, 2])
def test_caption_loss_follows_the_formula(excluded_stimulus):
    model, fmri = build_model(), draw_trials("ann", 3)
    sentences = [[1, 2, 3, 9, 10], [11, 6, 7, 8, 9, 2], [13]]
    labels = torch.tensor([[*caption, EOS] + [-100] * (6 - len(caption)) for caption in sentences])
    bank_index = None if excluded_stimulus is None else torch.full((3,), excluded_stimulus)
    losses = model(fmri, "ann", labels=labels, bank_index=bank_index).caption_losses
    for trial, caption, loss in zip(fmri, sentences, losses.tolist()):
        expected = -math.log(compute_expected_probability(model, trial, caption, excluded_stimulus))
        assert loss * (len(caption) + 1) == pytest.approx(expected, abs=1e-3)


def test_gradients_are_finite_when_the_bank_is_smaller_than_the_mixture():
    model = build_model(mixture_neighbors=32)
    labels = torch.tensor([[1, 2, 14, EOS], [5, EOS, -100, -100]])
    model(draw_trials("ann", 2), "ann", labels=labels, bank_index=torch.tensor([0, 1])).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.grad is not None)
    assert model.bank.copy_coefficients.grad.any()


@pytest.mark.parametrize("use_cache", [True, False])
def test_beam_search_agrees_with_transformers_and_the_formula(use_cache):
    model, fmri = build_model(), draw_trials("ann", 20)
    options = {"output_scores": True, "return_dict_in_generate": True, "use_cache": use_cache, "min_new_tokens": 3}
    expected = model.generate(fmri, "ann", num_beams=3, **options)
    actual = strip_special_tokens(model.generate(fmri, "ann", num_beams=3, min_new_tokens=3))
    assert actual == strip_special_tokens(expected.sequences) and len(set(map(str, actual))) > 1
    probability = compute_expected_probability(model, fmri[0], actual[0])
    assert expected.sequences_scores[0].item() == pytest.approx(math.log(probability), abs=1e-3)


def test_template_captions_are_reproduced_exactly():
    templates = [[1, 2, 3, 1, 4], [1, 2, 3, 1, 5], [1, 2, 3, 1, 6, 3, 7], [1, 8, 9]]
    actual = strip_special_tokens(
        build_model(bank=[[caption] for caption in templates]).generate(draw_trials("ann", 60), "ann")
    )
    assert all(caption in templates for caption in actual) and len(set(map(str, actual))) >= 3


def test_sentences_end_only_in_tokens_that_end_training_captions():
    model = build_model(mixture_neighbors=0)
    model.decoder.tokens.weight.data[EOS] *= 3  # so that the decoder would end after any token
    actual = strip_special_tokens(model.generate(draw_trials("ann", 100), "ann"))
    assert {caption[-1] for caption in actual} <= {caption[-1] for stimulus in CAPTIONS for caption in stimulus}


@pytest.mark.parametrize("length", [2, 12])
def test_consensus_obeys_length_limits(length):
    sequences = build_model().generate(draw_trials("ann"), "ann", min_new_tokens=length, max_new_tokens=length)
    assert {len(caption) for caption in strip_special_tokens(sequences)} == {length}
