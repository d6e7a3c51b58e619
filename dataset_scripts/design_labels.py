"""The regressor names that SPM and AFNI store with their estimates, of which only some are trials."""

import logging
import re
from collections.abc import Sequence

from nibabel.brikhead import AFNIImage
from nibabel.spatialimages import SpatialImage

from dataset_scripts.messages import format_truncated_list

SPM_DESCRIPTION = re.compile(r"spm_spm:beta \(\d+\) - (.*)")
# Not parametric modulators, derivatives, drifts, constants or statistics.
TRIAL_LABEL = re.compile(r"Sn\(\d+\) ([^^]*)\*bf\(1\)|(?!Run#\d+Pol#)(.*)#\d+_Coef")

logger = logging.getLogger(__name__)


def find_trial_volumes(images: Sequence[SpatialImage]) -> dict[int, str]:
    """Map the index of each trial's volume, counted across `images`, to its condition. Empty without such labels."""
    labels_by_image = [_read_volume_labels(image) for image in images]
    if not all(labels_by_image):
        return {}
    labels = [label for image_labels in labels_by_image for label in image_labels]
    matches = {index: match for index, label in enumerate(labels) if (match := TRIAL_LABEL.fullmatch(label))}
    if matches and (omitted := [label for index, label in enumerate(labels) if index not in matches]):
        logger.info("Omitted %d volume(s) that are not trials: %s.", len(omitted), format_truncated_list(omitted))
    return {index: match[1] or match[2] for index, match in matches.items()}


def _read_volume_labels(image: SpatialImage) -> list[str]:
    if isinstance(image, AFNIImage):
        return image.header.get_volume_labels() or []
    description = dict(getattr(image.header, "items", list)()).get("descrip")
    match = description is not None and SPM_DESCRIPTION.match(description.item().decode("latin-1"))
    return [match[1]] if match and len(image.shape) == 3 else []
