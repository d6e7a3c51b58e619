"""A split that holds out whole semantic clusters, so that no test stimulus has a near duplicate in training."""

import logging
from collections import Counter
from pathlib import Path

import numpy as np
from scipy.cluster.vq import kmeans2

from dataset_scripts.caption_reader import CaptionSource
from dataset_scripts.image_copies import group_copies
from dataset_scripts.outputs import check_output
from dataset_scripts.records import SPLITS
from dataset_scripts.resplit import resplit
from dataset_scripts.splits import DRAWN_SPLIT_SIZES
from dataset_scripts.store import PreparedDataset
from dataset_scripts.writer import DATASET_OUTPUT
from yomind.core.pretrained_names import OPENAI_CLIP
from yomind.semantics.texts import get_stimulus_texts, resolve_text_file

logger = logging.getLogger(__name__)

CLUSTERS, KMEANS_ITERATIONS = 40, 30
TEST_SHARE, VALIDATION_SHARE = DRAWN_SPLIT_SIZES["test"][0], DRAWN_SPLIT_SIZES["validation"][0]


def hold_out_clusters(
    data: str | Path,
    out: str | Path,
    *,
    clusters: int = CLUSTERS,
    test_share: float = TEST_SHARE,
    validation_share: float = VALIDATION_SHARE,
    descriptions: CaptionSource | None = None,
    clip: str = OPENAI_CLIP,
    seed: int = 0,
    overwrite: bool = False,
) -> Path:
    """Copy a dataset with each k-means cluster of its stimuli in one split, and return the new directory.

    Args:
        data: A prepared dataset's directory or Hub id.
        out: The directory for the copy.
        clusters: The number of k-means clusters.
        test_share: The minimum fraction of the stimuli in the test split.
        validation_share: The minimum fraction of the stimuli in the validation split.
        descriptions: A file of texts to cluster by, instead of the dataset's captions.
        clip: The CLIP whose embeddings are clustered.
        seed: The seed of the clusters, and of which ones are held out.
        overwrite: Replace a dataset in the output directory.
    """
    if clusters < 3 or not (test_share > 0 and validation_share > 0 and test_share + validation_share < 1):
        raise ValueError(
            f"clusters is {clusters}, test_share is {test_share} and validation_share is {validation_share}; "
            "expected 3 or more clusters, and positive fractions whose sum is less than 1."
        )
    dataset, generator = PreparedDataset(data), np.random.default_rng(seed)
    if Path(out).resolve() == dataset.root:
        raise ValueError(f"{out} is the dataset itself, whose split would be lost. Choose another out.")
    check_output(out, DATASET_OUTPUT, overwrite)
    labels = cluster_stimuli(dataset, clusters, resolve_text_file(descriptions), clip, generator)

    sizes = Counter(labels.values())
    unassigned, cluster_splits = generator.permutation(sorted(sizes)).tolist(), {}
    for split, fraction in (("test", test_share), ("validation", validation_share)):
        selected: list[int] = []
        while unassigned and sum(sizes[label] for label in selected) < fraction * len(labels):
            selected.append(unassigned.pop())
        cluster_splits.update(dict.fromkeys(selected, split))
        logger.info("%s: %d stimuli in %d clusters.", split, sum(sizes[label] for label in selected), len(selected))
    splits = {stimulus: cluster_splits.get(label, "train") for stimulus, label in labels.items()}
    for subject in dataset.subjects:
        subject_splits = {splits[stimulus] for split in SPLITS for stimulus in dataset.trials(subject, split).stimulus}
        if empty_splits := [split for split in SPLITS if split not in subject_splits]:
            raise ValueError(
                f"With {len(sizes)} clusters, {subject} would have no {empty_splits[0]} stimuli. Change test_share, "
                "validation_share, clusters or seed."
            )
    return resplit(dataset, splits, out, overwrite)


def cluster_stimuli(
    data: PreparedDataset,
    cluster_count: int,
    descriptions: str | Path | None,
    clip: str,
    generator: np.random.Generator,
) -> dict[str, int]:
    """Return each stimulus's k-means label, from its centered CLIP embeddings. Copies of an image get one label."""
    stimuli = data.stimuli
    points = embed_with_available_texts(data, descriptions, clip)
    points -= points.mean(0)
    points /= np.linalg.norm(points, axis=1, keepdims=True).clip(min=1e-12)
    cluster_count = min(cluster_count, len(np.unique(points, axis=0)))
    labels = dict(
        zip(stimuli, kmeans2(points, cluster_count, KMEANS_ITERATIONS, minit="++", rng=generator)[1].tolist())
    )
    representatives = group_copies(data.get_image_fingerprints(stimuli))
    return {stimulus: labels[representatives.get(stimulus, stimulus)] for stimulus in stimuli}


def embed_with_available_texts(data: PreparedDataset, descriptions: str | Path | None, clip: str) -> np.ndarray:
    """Return (stimuli, features). Captions may be missing if `data` has images."""
    from yomind.semantics.stimulus_space import embed_stimuli

    if descriptions or not data.has_images:
        texts = get_stimulus_texts(data, data.stimuli, descriptions, "descriptions")
    else:
        texts = data.captions(data.stimuli)
    return embed_stimuli(
        data, data.stimuli, dict(zip(data.stimuli, texts)) if any(texts) else None, clip
    ).points.numpy()
