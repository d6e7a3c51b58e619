"""`describe`: a model-labelled description of every stimulus, generated or imported."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import TypedDict

from tqdm.auto import tqdm

from dataset_scripts.caption_reader import CaptionSource
from dataset_scripts.hub import fingerprint_model
from dataset_scripts.messages import format_truncated_list
from dataset_scripts.outputs import Output, hash_content, open_output_file
from dataset_scripts.store import PreparedDataset
from yomind.semantics.texts import get_stimulus_texts, resolve_text_file

logger = logging.getLogger(__name__)
DEFAULT_MODEL = "Qwen/Qwen2.5-VL-7B-Instruct"
PAPER_PROMPT = "What are useful features for distinguishing this image?"
MAX_NEW_TOKENS, BATCH_SIZE = 512, 8
SIGNATURE = r'^\{"stimulus": .*"description": .*"model": '
# Up to the last period that does not follow the number of a list item.
COMPLETE_SENTENCES = re.compile(r".*(?:(?<!\s\d)(?<!\s\d\d)[.!?](?=\s|$)|[。！？])", re.DOTALL)


class Description(TypedDict):
    description: str
    truncated: bool  # generation reached max_new_tokens


def describe(
    data: str | Path,
    out: str | Path,
    model: str | Path | None = None,
    *,
    import_file: CaptionSource | None = None,
    prompt: str = PAPER_PROMPT,
    max_new_tokens: int = MAX_NEW_TOKENS,
    batch_size: int = BATCH_SIZE,
    trust_remote_code: bool = False,
    overwrite: bool = False,
) -> Path:
    """Write a model-labelled description of every stimulus, or import descriptions, and return the file.

    The file is JSON Lines with `stimulus`, `description` and `model`. Calling again after an interruption resumes.

    Args:
        data: A prepared dataset's directory or Hub id.
        out: The JSON Lines file to write.
        model: An image-text-to-text model's directory or Hub id; by default Qwen/Qwen2.5-VL-7B-Instruct (about 17 GB).
            For imported text, the name of its author.
        import_file: A caption file, in any supported format, to take the text from.
        prompt: The question that the model is asked about each image.
        max_new_tokens: The maximum length of a description, in tokens.
        batch_size: The number of images described at a time.
        trust_remote_code: Allow the model to run its own code.
        overwrite: Replace the output file, and discard unfinished work that had other settings.
    """
    dataset, out = PreparedDataset(data), Path(out)
    if (import_file := resolve_text_file(import_file)) is not None:
        texts = get_stimulus_texts(dataset, dataset.stimuli, import_file, "import_file")
        origin = {"model": str(model or "not stated"), "imported_from": Path(import_file).name}
        pairs = ((stimulus, text) for stimulus, group in zip(dataset.stimuli, texts) for text in group)
        with open_output_file(out, SIGNATURE, overwrite, origin) as output:
            _publish_records(output, ({"stimulus": stimulus, "description": text} | origin for stimulus, text in pairs))
        return out

    if not dataset.has_images:
        raise ValueError(f"{dataset.name} has no images. Prepare it with images, or pass import_file.")
    if min(batch_size, max_new_tokens) < 1:
        raise ValueError(f"batch_size is {batch_size} and max_new_tokens {max_new_tokens}; both must be 1 or more.")
    name = str(model or DEFAULT_MODEL)
    origin = {"model": name, "prompt": prompt}
    inputs = origin | {"model": hash_content(name) if Path(name).is_dir() else name, "max_new_tokens": max_new_tokens}
    with open_output_file(out, SIGNATURE, overwrite, inputs) as output:
        from yomind.semantics.vision_language_model import VisionLanguageModel  # import_file needs no torch

        generate_texts = VisionLanguageModel(name, prompt, max_new_tokens, trust_remote_code).generate_texts
        results = _describe_images(output, generate_texts, fingerprint_model(name), dataset, batch_size)
        _publish_records(output, ({"stimulus": stimulus, **result, **origin} for stimulus, result in results.items()))
    if truncated := [stimulus for stimulus, result in results.items() if result["truncated"]]:
        message = "%d descriptions reached max_new_tokens = %d, and end at their last complete sentence, if any: %s."
        logger.warning(message, len(truncated), max_new_tokens, format_truncated_list(truncated))
    if empty := [stimulus for stimulus, result in results.items() if not result["description"]]:
        logger.warning("The description is empty for %s, so `train` refuses the file.", format_truncated_list(empty))
    return out


def drop_incomplete_sentence(text: str) -> str:
    """Return `text` up to its last complete sentence, or unchanged if it has none."""
    return match[0] if (match := COMPLETE_SENTENCES.match(text)) else text


def _describe_images(
    output: Output,
    generate_texts: Callable[[Sequence[bytes]], list[tuple[str, bool]]],
    model_fingerprint: str,
    data: PreparedDataset,
    batch_size: int,
) -> dict[str, Description]:
    """Return each stimulus's description. Each image is a resumable step of `output`, keyed by its content."""
    hashes = data.get_image_hashes(data.stimuli)
    keys = {stimulus: (model_fingerprint, image_hash) for stimulus, image_hash in zip(data.stimuli, hashes)}
    results = {key: output.load_step(key) for key in keys.values()}
    missing = {key: stimulus for stimulus, key in keys.items() if results[key] is None}
    with tqdm(total=len(keys), initial=len(keys) - len(missing), desc="Describing", unit="image") as progress:
        for batch in batched(data.images(missing.values()), batch_size):
            stimuli, images = zip(*batch)
            for key, (text, truncated) in zip(map(keys.__getitem__, stimuli), generate_texts(images)):
                description = drop_incomplete_sentence(text) if truncated else text
                results[key] = Description(description=description, truncated=truncated)
                output.save_step(key, results[key])
            progress.update(len(batch))
    return {stimulus: results[key] for stimulus, key in keys.items()}


def _publish_records(output: Output, records: Iterable[Mapping[str, object]]) -> None:
    with output.publish() as directory, (directory / output.kind.name).open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    logger.info("Wrote %s. Its text is model-labelled.", output.directory / output.kind.name)
