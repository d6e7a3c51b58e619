"""The ridge stage and the scores, against independent calculations."""

from itertools import combinations

import numpy as np
import pytest
import scipy.linalg
import torch

from dataset_scripts.image_decoding import decode_image
from dataset_scripts.store import PreparedDataset, Voxels
from yomind.core.shuffling import draw_control_indices
from yomind.core.trials import StimulusAverages
from yomind.reconstruction.latents import predict_latents, select_regions
from yomind.reconstruction.settings import Settings, resize_to_square
from yomind.semantics.clip import Clip

pytest.importorskip("skimage", reason="needs the reconstruct extra")

from yomind.reconstruction.metrics import ImageScorer, compute_identification_accuracy, load_fid  # noqa: E402


def test_ridge_matches_normal_equations_and_ignores_constant_and_nan_voxels():
    rng = np.random.default_rng(0)
    fmri = 5 + rng.normal(size=(36, 8)) * rng.uniform(1, 9, 8)
    latents = 3 + fmri[:30] @ rng.normal(size=(8, 5)) + rng.normal(size=(30, 5))
    invalid_voxels = np.column_stack([np.r_[np.full(30, 0.1), np.full(6, 9.0)], np.full(36, np.nan)])
    rows = torch.tensor(np.hstack([fmri, invalid_voxels])).float()
    actual = predict_latents(StimulusAverages([""] * 30, rows[:30]), rows[30:], lambda _: torch.tensor(latents).float())

    scaled = (fmri - fmri[:30].mean(0)) / fmri[:30].std(0, ddof=1)
    weights = np.linalg.solve(scaled[:30].T @ scaled[:30] + actual.penalty * np.eye(8), scaled[:30].T @ latents)
    assert actual.latents.numpy() == pytest.approx(scaled[30:] @ weights + latents.mean(0), abs=0.02)
    assert 0.9 < actual.explained_variance < 1


def test_the_early_region_is_the_default():
    assert select_regions("s", Voxels(["ventral", "Early"]), None) == ["Early"]
    assert select_regions("s", Voxels(["V1", "V2"]), None) == ["V1", "V2"]
    assert select_regions("s", Voxels(["early", "V1", "V2"]), ["v2", "V1"]) == ["V1", "V2"]


@pytest.mark.parametrize("candidate_count", [2, 10])
def test_identification_is_the_mean_over_every_draw(candidate_count):
    similarities = np.random.default_rng(0).integers(5, size=13)
    for target, target_similarity in enumerate(similarities):
        draws = np.array(list(combinations(np.delete(similarities, target), candidate_count - 1)))
        wins = (draws.max(1) <= target_similarity) / (1 + (draws == target_similarity).sum(1))
        assert compute_identification_accuracy(similarities, target, candidate_count) == pytest.approx(wins.mean())
    assert compute_identification_accuracy(np.zeros(982), 7, candidate_count) == pytest.approx(1 / candidate_count)


def test_scores_of_exact_copies_and_of_constant_images(data, tmp_path):
    class CornerFeatures(torch.nn.Module):
        def forward(self, images):
            return images[:, :, :16, :16].float().mean((2, 3))

    dataset = PreparedDataset(data)
    stimuli = dataset.stimuli[11::-1]
    stimulus_images = {name: resize_to_square(decode_image(image), 32) for name, image in dataset.images(stimuli)}
    stages = {"copy": [], "dim": [], "same": [[tmp_path / "copy0.png"] * 2] * 12}
    for index, name in enumerate(stimuli):
        for stage, variant in (
            ("copy", stimulus_images[name]),
            ("dim", stimulus_images[name].point(lambda value: value // 2)),
        ):
            stages[stage].append([tmp_path / f"{stage}{index}.png"])
            variant.save(stages[stage][-1][0])
    scorer = ImageScorer(dataset, Settings(size=32, seed=0), Clip("random"), load_fid(CornerFeatures()))
    scorer.score_subject(
        stimuli[:3], range(3), None, {"copy": stages["copy"][:3]}
    )  # an earlier subject must not affect the next
    scores = scorer.score_subject(stimuli, range(12), dataset.captions(stimuli), stages)

    for metric in ("ssim", "two_way_pixels", "clip_score", "two_way_clip"):
        assert scores["copy"].true[metric] == pytest.approx(100, abs=0.01)
        assert (scores["copy"].shuffled[metric] < scores["copy"].true[metric]).all()
    for metric, chance in (("two_way_pixels", 50), ("two_way_clip", 50), ("clip_text_10way", 10)):
        assert scores["same"].true[metric].mean() == pytest.approx(chance)
        assert scores["same"].shuffled[metric] == pytest.approx(scores["same"].true[metric])

    pixels = np.stack([np.asarray(variant)[:16, :16] for variant in stimulus_images.values()])
    real, dim = pixels.mean((1, 2)), (pixels // 2).mean((1, 2))
    first, second = np.cov(real.T), np.cov(dim.T)
    covariance_term = np.trace(first + second - 2 * scipy.linalg.sqrtm(first @ second).real)
    assert scores["dim"].fid == pytest.approx(np.sum((real.mean(0) - dim.mean(0)) ** 2) + covariance_term, rel=1e-4)
    assert scores["copy"].fid == pytest.approx(0, abs=0.01)


def test_control_exchanges_whole_units():
    units = np.array([5, 5, 5, 1, 1, 8, 8, 8, 8, 5])
    for seed in range(10):
        source_units = units[draw_control_indices(units.tolist(), np.random.default_rng(seed))]
        assert (source_units != units).all()
        assert len(set(zip(units, source_units))) == len(set(source_units)) == 3


@pytest.mark.parametrize("units", [[0, 0, 1, 1], [0, 0, 0, 0]])
def test_control_scores_each_stimulus_against_another_block(data, tmp_path, units):
    dataset = PreparedDataset(data)
    stimuli = dataset.stimuli[:4]
    paths = {stimulus: tmp_path / stimulus for stimulus in stimuli}
    for stimulus, image in dataset.images(stimuli):
        paths[stimulus].write_bytes(image)
    scorer = ImageScorer(dataset, Settings(size=32), None, None)
    copies = [[path] for path in paths.values()]
    scores = scorer.score_subject(stimuli, units, None, {"copies": copies, "swapped": copies[2:] + copies[:2]})
    assert (scores["copies"].shuffled["ssim"] < 99).all()
    if len(set(units)) == 2:  # swapping the two blocks back restores the true pairing
        assert scores["swapped"].shuffled["ssim"] == pytest.approx(100)
