"""Scores of reconstructed images against the stimuli, for the true pairing and for a shuffled control."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from scipy.special import comb
from skimage.metrics import structural_similarity

from dataset_scripts.image_decoding import decode_image
from dataset_scripts.store import PreparedDataset
from yomind.core.devices import get_default_device
from yomind.core.errors import OFFLINE, classify_failure
from yomind.core.shuffling import draw_control_indices
from yomind.reconstruction.settings import Settings, resize_to_square
from yomind.semantics.clip import OPENAI_CLIP, RANDOM, Clip
from yomind.trained_models.loading import TrainedModel

if TYPE_CHECKING:
    from torchmetrics.image.fid import FrechetInceptionDistance

CLIP_METRICS = ("clip_score", "two_way_clip", "clip_text_10way")
PIXEL_CORRELATION_SIDE, TEXT_CANDIDATE_COUNT = 64, 10


def compute_identification_accuracy(similarities: np.ndarray, target: int, candidate_count: int) -> float:
    """Return the probability that `target` is the most similar of k candidates, itself and k - 1 random others.

    Of n similarities, with l lower than the target's and e equal to it (its own included), that is the mean of
    C(l + j, k - 1) / C(n - 1, k - 1) over j = 0, ..., e - 1. Ties break at random, so equal similarities give 1 / k.
    """
    ranks = (similarities < similarities[target]).sum() + np.arange((similarities == similarities[target]).sum())
    return float(comb(ranks, candidate_count - 1).mean() / comb(len(similarities) - 1, candidate_count - 1))


def load_scoring_clip(name: str | None, trained: TrainedModel, skipped: dict[str, str]) -> Clip | None:
    """Load the CLIP `name`, by default the model's. If that default is unusable, add the reason to `skipped`."""
    if not (name or trained.training_record):
        reason = "the model has no recipe.json, so its CLIP is unknown; pass clip"
    elif not name and trained.get_clip_name() == RANDOM:
        reason = f"the model was trained with a random CLIP; pass {OPENAI_CLIP} as clip"
    else:
        clip = Clip(trained.get_clip_name(name))
        try:
            clip.texts([""])  # loads the weights, so that a failure precedes the reconstruction
            return clip
        except (OSError, RuntimeError) as error:
            if name or classify_failure(error) != OFFLINE:
                raise
            reason = f"{clip.name} could not be downloaded; connect, or pass another clip"
    skipped.update(dict.fromkeys(CLIP_METRICS, reason))
    return None


def load_fid(network: bool | str | Path | Callable) -> "FrechetInceptionDistance":
    """Return torchmetrics' FID from a feature network or a file of Inception's weights. True downloads them."""
    if isinstance(network, str | Path) and not Path(network).is_file():
        raise FileNotFoundError(f"There is no file {network}. fid must be Inception's weights, or true to fetch them.")
    try:
        from torchmetrics.image.fid import FrechetInceptionDistance

        if isinstance(network, str | Path):
            torch.load(network, weights_only=True)  # torch-fidelity would run any code in the file
            metric = FrechetInceptionDistance(feature_extractor_weights_path=str(network))
        else:
            metric = FrechetInceptionDistance() if network is True else FrechetInceptionDistance(network)
    except (ImportError, OSError) as error:
        raise OSError(f"fid is {network}, but its network could not be loaded: {error}") from error
    except (RuntimeError, TypeError, KeyError, EOFError, pickle.UnpicklingError) as error:
        raise OSError(f"fid is {network}, which could not be loaded as FID's Inception network.") from error
    # FID sums in float64, which Apple's GPUs lack.
    return metric if get_default_device().type == "mps" else metric.to(get_default_device())


class StageScores(NamedTuple):
    true: dict[str, np.ndarray]  # by metric, (stimuli,): 100 times the mean over samples
    shuffled: dict[str, np.ndarray]
    fid: float | None


@dataclass
class ImageScorer:
    """Reads one image at a time, and keeps only a grayscale copy and feature vectors of each stimulus."""

    data: PreparedDataset
    settings: Settings
    clip: Clip | None
    fid: "FrechetInceptionDistance | None"

    def score_subject(
        self,
        stimuli: Sequence[str],
        units: Sequence[int],
        texts: Sequence[Sequence[str]] | None,
        paths: dict[str, list[list[Path]]],
    ) -> dict[str, StageScores]:
        """Score each stage. `units`, `texts` and each stage's `paths` have an entry per stimulus.

        The control scores a stimulus against the images of another resampling unit or, if there is only one unit,
        of another stimulus.
        """
        if self.fid is not None:
            self.fid.reset_real_features = True
            self.fid.reset()
            self.fid.reset_real_features = False  # the stages share the stimuli
        features = {name: self._extract_image_features(image, real=True) for name, image in self.data.images(stimuli)}
        targets = {
            kind: np.stack([features[name].pop(kind) for name in stimuli]) for kind in list(features[stimuli[0]])
        }
        if self.clip is not None and texts is not None:
            targets["text"] = np.stack([_average_embeddings(self.clip.texts(group)) for group in texts])
        generator = np.random.default_rng(self.settings.seed)
        control_indices = draw_control_indices(units if len(set(units)) > 1 else range(len(units)), generator)
        return {stage: self._score_stage(paths[stage], targets, control_indices) for stage in paths}

    def _score_stage(
        self, paths: list[list[Path]], targets: dict[str, np.ndarray], control_indices: np.ndarray
    ) -> StageScores:
        true, shuffled = (defaultdict[str, np.ndarray](lambda: np.zeros(len(paths))) for _ in range(2))
        for index, sample_paths in enumerate(paths):
            pairings = [(true, index), *((shuffled, int(row)) for row in np.flatnonzero(control_indices == index))]
            for path in sample_paths:
                features = self._extract_image_features(path.read_bytes(), real=False)
                for scores, target in pairings:
                    for metric, value in _score_image(features, targets, target).items():
                        scores[metric][target] += 100 * value / len(sample_paths)
        if self.fid is None:
            return StageScores(dict(true), dict(shuffled), None)
        fid = float(self.fid.compute())
        self.fid.reset()
        return StageScores(dict(true), dict(shuffled), fid)

    @torch.no_grad()
    def _extract_image_features(self, encoded_image: bytes, real: bool) -> dict[str, np.ndarray]:
        """Return the grayscale image, and unit vectors of its pixels and CLIP embedding. This also updates FID."""
        image = resize_to_square(decode_image(encoded_image), self.settings.size)
        pixels = np.asarray(resize_to_square(image, PIXEL_CORRELATION_SIDE), np.float32).ravel()
        features = {"gray": np.asarray(image.convert("L")), "pixels": _normalize_vector(pixels - pixels.mean())}
        if self.clip is not None:
            features["clip"] = _average_embeddings(self.clip.images([image]))
        if self.fid is not None:
            self.fid.update(torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].to(self.fid.device), real=real)
        return features


def _score_image(features: dict[str, np.ndarray], targets: dict[str, np.ndarray], target: int) -> dict[str, float]:
    """Score one image's `features` against row `target` of `targets`, the features of all stimuli."""
    # Unlike a matrix product, einsum rounds equal rows equally, so they tie.
    cosines = {
        kind: np.einsum("sf,f->s", rows, features["clip" if kind == "text" else kind])
        for kind, rows in targets.items()
        if kind != "gray"
    }
    # The settings of Wang et al. (2004), which are not scikit-image's defaults.
    ssim = structural_similarity(
        features["gray"], targets["gray"][target], gaussian_weights=True, sigma=1.5, use_sample_covariance=False
    )
    scores = {"ssim": ssim, "two_way_pixels": compute_identification_accuracy(cosines["pixels"], target, 2)}
    if "clip" in cosines:
        scores["clip_score"] = cosines["clip"][target]
        scores["two_way_clip"] = compute_identification_accuracy(cosines["clip"], target, 2)
    if "text" in cosines:
        scores["clip_text_10way"] = compute_identification_accuracy(cosines["text"], target, TEXT_CANDIDATE_COUNT)
    return scores


def _average_embeddings(clip_tokens: list[torch.Tensor]) -> np.ndarray:
    """Return the normalized mean of the normalized embeddings in a result of `Clip`."""
    return _normalize_vector(np.mean([_normalize_vector(tokens[0].float().numpy()) for tokens in clip_tokens], axis=0))


def _normalize_vector(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) or 1)
