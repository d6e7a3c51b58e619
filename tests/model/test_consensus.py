import pytest
import torch
from pycocoevalcap.cider.cider import Cider

from modeling_yomind.ngrams import ExpectedCider, NgramTable
from tests.model.builders import CAPTIONS, build_tiny_model, draw_trials, strip_special_tokens


def draw_captions(stimuli, seed=0):
    """Captions of six tokens, none repeated within one, from a vocabulary small enough for n-grams to recur."""
    generator = torch.Generator().manual_seed(seed)
    return [
        [(1 + torch.randperm(40, generator=generator)[:6]).sort().values.tolist() for _ in range(2)]
        for _ in range(stimuli)
    ]


def build_table(captions):
    all_captions = [caption for stimulus_captions in captions for caption in stimulus_captions]
    lengths, counts = (
        torch.tensor([len(c) for c in all_captions]),
        torch.tensor([len(stimulus_captions) for stimulus_captions in captions]),
    )
    return NgramTable(torch.tensor(sum(all_captions, [])), lengths, counts)


def compute_official_cider(candidate, captions):
    """The candidate's score against each stimulus, from 0 to 1."""
    references = {
        n: [" ".join(map(str, caption)) for caption in stimulus_captions]
        for n, stimulus_captions in enumerate(captions)
    }
    return (
        torch.tensor(Cider().compute_score(references, {n: [" ".join(map(str, candidate))] for n in references})[1])
        / 10
    )


@pytest.mark.parametrize("kind", ["copy", "blend", "long", "repeated"])
def test_expected_cider_matches_pycocoevalcap(kind):
    captions = draw_captions(200)
    first, second = captions[3][0], captions[8][1]
    candidate = {"copy": first, "blend": first[:3] + second[2:], "long": first + second, "repeated": first[:4] * 2}[
        kind
    ]
    stimuli, weights = torch.tensor([[3, 8, 50]]), torch.tensor([[0.6, 0.3, 0.1]])
    expected_cider = ExpectedCider(build_table(captions), stimuli, weights)
    actual = expected_cider(torch.tensor([[[*candidate, -1, -1]]]))
    expected = compute_official_cider(candidate, captions)[stimuli[0]].float() @ weights[0]
    assert actual.item() == pytest.approx(expected.item(), rel=5e-3)
    assert expected > 0.05


def test_squared_norm_matches_the_dense_matrix():
    table = build_table(draw_captions(30))
    dense = torch.zeros(30, len(table.keys))
    dense[torch.repeat_interleave(table.row_sizes), table.ngram] = table.weight
    weights = torch.randn(5, 30)
    torch.testing.assert_close(table.compute_squared_norm(weights), (weights @ dense).square().sum(1) / 4)


def test_ngrams_do_not_span_captions():
    table = build_table([[[1, 2], [3]], [[4]]])
    assert len(table.keys) == 5  # four tokens and "1 2"


def test_long_texts_do_not_collapse_to_a_word():
    """An untrained GPT-2 finds every token unlikely, and a long text has many."""
    long = [[[1 + (step * n) % 11 for n in range(120)]] for step in (1, 2, 3, 4)]
    model = build_tiny_model(True, bank=long, max_positions=200, fluency_weight=0.0025)
    assert min(map(len, strip_special_tokens(model.generate(draw_trials("ann"), "ann", max_new_tokens=150)))) > 40


@pytest.mark.parametrize("method", ["load_state_dict", "data"])
def test_changed_bank_is_used_after_generate(method):
    other_bank = [[[14 - token for token in caption] for caption in stimulus] for stimulus in CAPTIONS]
    model, other, fmri = build_tiny_model(True), build_tiny_model(True, bank=other_bank), draw_trials("ann", 20)
    before, expected = (
        strip_special_tokens(model.generate(fmri, "ann")),
        strip_special_tokens(other.generate(fmri, "ann")),
    )
    if method == "data":
        model.bank.tokens.data.copy_(other.bank.tokens)
    else:
        model.load_state_dict(other.state_dict())
    assert strip_special_tokens(model.generate(fmri, "ann")) == expected != before
