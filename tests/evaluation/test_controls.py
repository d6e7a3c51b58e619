"""Controls and CLIP metrics against plain computations."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.store import PreparedDataset, Trials
from yomind.core.ridge import PENALTIES
from yomind.evaluation.clip_metrics import ClipScorer, compute_two_way_accuracy, identify_images
from yomind.evaluation.controls import CaptionPool, shuffle_rows
from yomind.evaluation.errors import NotApplicableError
from yomind.evaluation.ridge_control import RidgeControl, select_fitting_splits
from yomind.semantics.clip import Clip
from yomind.semantics.stimulus_space import compute_nearest_distances, embed_stimuli


@pytest.mark.parametrize("seed", range(10))
def test_shuffle_preserves_subject_and_changes_stimulus(seed):
    subjects, stimuli = list("aaaaaaabbbcc"), [1, 2, 1, 3, 2, 4, 1] + [1, 2, 3] + [1, 2]
    rows = shuffle_rows(subjects, stimuli, seed)
    assert [subjects[row] for row in rows] == subjects
    assert all(stimuli[row] != stimulus for row, stimulus in zip(rows, stimuli))
    assert sorted(rows[7:]) == list(range(7, 12))


def test_shuffling_moves_whole_units():
    source_rows = np.reshape(shuffle_rows(["a"] * 15, np.repeat(range(5), 3)), (5, 3))
    assert (source_rows == source_rows[:, :1] + range(3)).all()
    assert sorted(source_rows[:, 0]) == [0, 3, 6, 9, 12] and (source_rows[:, 0] // 3 != range(5)).all()


def test_one_stimulus_cannot_be_shuffled():
    with pytest.raises(NotApplicableError, match="one test stimulus"):
        shuffle_rows("aa", [1, 1])


def test_consensus_follows_weights_and_constant_matches_other_stimuli():
    texts = [["red bus", "one odd remark"], ["red bus stops"], ["big red bus"], ["cat sleeps"] * 5, ["dog"], ["kite"]]
    pool = CaptionPool(texts)
    weights = np.array([[1, 1, 1, 0, 0, 0], [0.1, 0, 0, 0.9, 0, 0]] * 40, np.float32)
    assert [("bus" in text, "cat" in text) for text in pool.select_consensus(weights)] == [
        (True, False),
        (False, True),
    ] * 40
    assert pool.find_best_constant() == "red bus"


def test_ridge_matches_a_direct_solution_and_ignores_drift_and_units(data):
    data = PreparedDataset(data)
    texts = dict(zip(data.stimuli, data.captions(data.stimuli)))
    generator, stimuli = np.random.default_rng(0), data.stimuli[:40]
    targets = embed_stimuli(data, stimuli, texts, "random").points.double().numpy()
    targets -= targets.mean(0)
    signal = targets @ generator.standard_normal((targets.shape[1], 12))
    train, test = (np.tile(signal, (2, 1)) / signal.std() + generator.standard_normal((80, 12)) for _ in range(2))

    def build_trials(values, sessions):
        # Drift this large is estimated by the session's mean, without shrinkage.
        drifted = (values + np.repeat(generator.normal(0, 90, (2, 12)), 40, 0)) * np.arange(1, 13)
        padded = np.hstack([drifted, np.full((80, 1), 7.0), 99 * generator.standard_normal((80, 1))])
        return Trials(stimuli * 2, np.repeat(sessions, 40).tolist(), LazyArray.from_array(padded))

    def center_sessions(values):
        return (values.reshape(2, 40, -1) - values.reshape(2, 40, -1).mean(1, keepdims=True)).reshape(80, -1)

    control = RidgeControl(data, [build_trials(train, ["a", "b"])], texts, "random", voxels=np.arange(13))
    deviations = center_sessions(train).std(0)
    means = (center_sessions(train) / deviations).reshape(2, 40, -1).mean(0)

    def solve_ridge(rows, penalty):
        x, y = means[rows] - means[rows].mean(0), targets[rows] - targets[rows].mean(0)
        return np.linalg.solve(x.T @ x + penalty * np.eye(12), x.T @ y)

    def compute_leave_one_out_error(penalty):
        others = [np.arange(40) != row for row in range(40)]
        predictions = [(means[~o][0] - means[o].mean(0)) @ solve_ridge(o, penalty) + targets[o].mean(0) for o in others]
        return np.square(predictions - targets).sum()

    best = min(PENALTIES.numpy() * np.square(means).sum(1).mean(), key=compute_leave_one_out_error)
    expected = center_sessions(test) / deviations @ solve_ridge(slice(None), best)
    np.testing.assert_allclose(
        control.predict_points(build_trials(test, ["c", "d"])), expected, atol=1e-3 * np.abs(expected).max()
    )


def test_max_trials_excludes_validation_split(data):
    data = PreparedDataset(data)
    train, validation = select_fitting_splits(data, "sim01", None)
    assert validation.stimulus == data.trials("sim01", "validation").stimulus
    [limited] = select_fitting_splits(data, "sim01", 30)
    assert limited.stimulus == train.stimulus[:30] and np.array_equal(limited.fmri[:], train.fmri[:30])


def test_distance_is_from_the_nearest_training_point_about_their_mean():
    training = torch.tensor([[6.0, 5], [4, 5]])
    distances = compute_nearest_distances(torch.tensor([[9.0, 5], [5, 6], [4, 6]]), training)
    assert distances.tolist() == pytest.approx([0, 1, 1 - 0.5**0.5], abs=1e-6)


def test_clip_scores_follow_their_definition(data, monkeypatch):
    data = PreparedDataset(data)
    first, second = data.stimuli[:2]
    encoded = dict(data.images([first]))[first]
    image = F.normalize(Clip("random").images([encoded])[0][0].float(), dim=0)
    other = torch.linalg.svd(image[None])[2][1]
    angles = {"near": 0.5, "reference": 0.8, "far reference": 3.0, "opposite": 2.5, "": 0.0}
    vectors = {f"A photo depicts {text}": 3 * (np.cos(a) * image + np.sin(a) * other) for text, a in angles.items()}
    monkeypatch.setattr(Clip, "texts", lambda self, texts: [vectors[text][None] for text in texts])
    scorer = ClipScorer(data, {second: ["near"], first: ["far reference", "reference"]}, "random")
    scores = scorer.score_captions([first] * 3, ["near", "opposite", ""])
    clip, text = 2.5 * np.cos(0.5), np.cos(0.3)
    assert scores["clip_score"].tolist() == pytest.approx([100 * clip, 0, 0], rel=1e-2)
    assert scores["ref_clip_score"].tolist() == pytest.approx([200 / (1 / clip + 1 / text), 0, 0], rel=1e-2)


def test_identification_centers_each_subject_and_counts_ties_as_misses():
    images, image_indices = torch.randn(8, 6, generator=torch.Generator().manual_seed(0)) + 20, torch.arange(8)
    tasks = identify_images(
        ["a"] * 8 + ["b"] * 8, torch.cat([images - 70, 2 * images]), images, image_indices.repeat(2)
    )
    assert {name: (float(accuracy.mean()), *baseline) for name, (accuracy, *baseline) in tasks.items()} == {
        "retrieval": (100, 8, 12.5),
        "retrieval_top5": (100, 8, 62.5),
        "two_way": (100, 2, 50),
    }
    assert not any(
        task.accuracy.any() for task in identify_images("a" * 8, images[[0] * 8], images, image_indices).values()
    )
    images[1] = images[0]
    tasks = identify_images("a" * 8, images, images, image_indices)
    assert tasks["retrieval"].accuracy.tolist() == [0, 0] + [100] * 6
    assert tasks["two_way"].accuracy.tolist() == pytest.approx([600 / 7] * 2 + [100] * 6)


def test_caption_two_way_centers_each_subject_and_counts_ties_as_half():
    references = torch.tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1], [40, 40]]) + 9  # no subject has the last stimulus
    rotated, constant = references[[1, 2, 3, 0]], references[[0] * 4]
    embeddings = torch.cat([references[:4] - 70, -references[:4], rotated, constant])
    accuracy = compute_two_way_accuracy("aaaabbbbccccdddd", embeddings, references, torch.arange(4).repeat(4))
    assert accuracy.tolist() == [100] * 4 + [0] * 4 + [50] * 8
