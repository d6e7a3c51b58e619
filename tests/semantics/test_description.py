"""`describe` with a tiny random model of the default's architecture, imports, and long text in training."""

import json
import shutil

import pytest
import torch
import transformers
from PIL import Image
from tokenizers import ByteLevelBPETokenizer

import yomind
from dataset_scripts.captions import read_captions
from dataset_scripts.store import PreparedDataset
from yomind.cli import main
from yomind.demo.simulation import write_simulation
from yomind.semantics.cache import ClipCache, hash_text
from yomind.semantics.clip import Clip
from yomind.semantics.description import PAPER_PROMPT, drop_incomplete_sentence
from yomind.semantics.texts import get_stimulus_texts
from yomind.semantics.vision_language_model import VisionLanguageModel
from yomind.trained_models.captioning import decode_captions
from yomind.trained_models.loading import load_trained_model
from yomind.training.examples import Collator
from yomind.training.language import END, load_language_model, normalize_caption

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TEMPLATE = (
    "{% for part in messages[0].content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>{{ ' answer' if add_generation_prompt }}"
)
LONG_TEXT = " ".join(f"Part {word} of it shows {word} things that lie {word} steps apart." for word in "abcdefgh")


@pytest.fixture(scope="module")
def small_data(tmp_path_factory):
    """A dataset whose images differ in size, so that their prompts differ in length."""
    root = write_simulation(tmp_path_factory.mktemp("small"), stimuli=20, subjects=1, voxels=40)
    for index, path in enumerate(sorted((root / "images").iterdir())):
        Image.open(path).resize((56 + 28 * (index % 3), 56)).save(path)
    return yomind.prepare("table", root / "subjects", root / "data", images=root / "images", simulated=True)


@pytest.fixture(scope="module")
def vlm_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vlm")
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(
        [PAPER_PROMPT, LONG_TEXT], vocab_size=330, special_tokens=SPECIAL_TOKENS, show_progress=False
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, pad_token=SPECIAL_TOKENS[0], eos_token=SPECIAL_TOKENS[1]
    )
    parts = transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen2VLVideoProcessor()
    transformers.Qwen2_5_VLProcessor(*parts, chat_template=TEMPLATE).save_pretrained(directory)
    shared = {"hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.3}
    text = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
    config = transformers.Qwen2_5_VLConfig(
        text_config=shared | text | {"bos_token_id": 0, "eos_token_id": 1},
        vision_config=shared | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "fullatt_block_indexes": [0]},
        vision_start_token_id=2,
        vision_end_token_id=3,
        image_token_id=4,
        video_token_id=5,
    )
    torch.manual_seed(0)
    model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    model.generation_config.do_sample = True  # as the real one ships
    model.save_pretrained(directory)
    return directory


@pytest.fixture(autouse=True)
def float32_arithmetic(monkeypatch):
    monkeypatch.setattr("yomind.semantics.vision_language_model.get_fast_dtype", lambda device: torch.float32)


def read_records(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def interrupt_generation(monkeypatch, after):
    """Raise `KeyboardInterrupt` at batch index `after`. The returned list records each finished batch's size."""
    sizes, call = [], VisionLanguageModel.generate_texts

    def count_batch(self, images):
        if len(sizes) == after:
            sizes.append(0)
            raise KeyboardInterrupt
        sizes.append(len(images))
        return call(self, images)

    monkeypatch.setattr(VisionLanguageModel, "generate_texts", count_batch)
    return sizes


def test_descriptions_are_independent_of_batch_size(small_data, vlm_directory, tmp_path):
    output_path = tmp_path / "batched.jsonl"
    main(
        [
            "describe",
            "--data",
            str(small_data),
            "--out",
            str(output_path),
            "--model",
            str(vlm_directory),
            "--max_new_tokens",
            "6",
        ]
    )
    single = yomind.describe(small_data, tmp_path / "single.jsonl", vlm_directory, max_new_tokens=6, batch_size=1)
    assert read_records(output_path) == read_records(single)

    dataset, texts = PreparedDataset(small_data), [row["description"] for row in read_records(output_path)]
    assert len(set(texts)) > 10 and not any("useful features" in text for text in texts)
    assert get_stimulus_texts(dataset, dataset.stimuli, output_path, "") == [[text] for text in texts]
    assert {(row["model"], row["prompt"]) for row in read_records(output_path)} == {(str(vlm_directory), PAPER_PROMPT)}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["batched.jsonl", "single.jsonl"]
    with pytest.raises(FileExistsError, match="overwrite"):
        yomind.describe(small_data, output_path, vlm_directory)


def test_truncated_is_set_only_at_max_new_tokens(small_data, vlm_directory):
    dataset, generator = PreparedDataset(small_data), VisionLanguageModel(str(vlm_directory), PAPER_PROMPT, 3)
    images = [image for _, image in dataset.images(dataset.stimuli[:2])]
    generator.model.generation_config.suppress_tokens = list(range(len(SPECIAL_TOKENS)))
    assert [is_truncated for _, is_truncated in generator.generate_texts(images)] == [True, True]
    generator.model.generation_config.forced_eos_token_id = 1
    generator.model.generation_config.suppress_tokens = None
    assert [is_truncated for _, is_truncated in generator.generate_texts(images)] == [False, False]


def test_interrupted_describe_resumes_and_writes_no_partial_file(small_data, vlm_directory, tmp_path, monkeypatch):
    complete = yomind.describe(small_data, tmp_path / "whole.jsonl", vlm_directory, max_new_tokens=4)
    output_path, model = tmp_path / "out.jsonl", shutil.copytree(vlm_directory, tmp_path / "model")
    sizes = interrupt_generation(monkeypatch, after=1)
    with pytest.raises(KeyboardInterrupt):
        yomind.describe(small_data, output_path, model, max_new_tokens=4)
    assert not output_path.exists()

    with (model / "model.safetensors").open("r+b") as file:  # other weights at the same path
        file.seek(-4, 2)
        file.write(b"1234")
    for change in ({"model": model}, {"prompt": "What is this?"}, {"max_new_tokens": 5}):
        with pytest.raises(FileExistsError, match=f"differs in {next(iter(change))}"):
            yomind.describe(small_data, output_path, **{"model": vlm_directory, "max_new_tokens": 4} | change)
    yomind.describe(small_data, output_path, vlm_directory, max_new_tokens=4, batch_size=5)
    assert sizes == [8, 0, 5, 5, 2]
    assert read_records(output_path) == read_records(complete) and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A cat. It is grey! It sits on a", "A cat. It is grey!"),
        ("Features: 1. A cat. 2. A 3.5 m wal", "Features: 1. A cat."),
        ("一只猫。它在", "一只猫。"),
        ("A cat on a", "A cat on a"),
    ],
)
def test_truncated_text_ends_at_a_complete_sentence(text, expected):
    assert drop_incomplete_sentence(text) == expected


def test_remote_code_requires_trust_remote_code(small_data, tmp_path):
    directory, marker = tmp_path / "custom", tmp_path / "ran"
    directory.mkdir()
    names = dict.fromkeys(("AutoConfig", "AutoProcessor", "AutoModelForImageTextToText"), "own.Own")
    (directory / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": names}))
    (directory / "own.py").write_text(f"open({str(marker)!r}, 'w').close()")
    with pytest.raises(ValueError, match="trust_remote_code"):
        yomind.describe(small_data, tmp_path / "out.jsonl", directory)
    assert not marker.exists() and not list(tmp_path.glob(".*"))


def test_imported_text_is_matched_to_the_stimuli(small_data, tmp_path):
    stimuli, source, output_path = PreparedDataset(small_data).stimuli, tmp_path / "harmon.json", tmp_path / "out.jsonl"
    texts = {f"photos/{name.upper()}": f"Café number {index}.\nIt is open." for index, name in enumerate(stimuli)}
    source.write_text(json.dumps(dict(list(texts.items())[2:])))
    with pytest.raises(ValueError, match=f"no text for 2 of 20 stimuli: {stimuli[0]}, {stimuli[1]}. Pass import_file"):
        yomind.describe(small_data, output_path, import_file=source)
    assert not output_path.exists()

    source.write_text(json.dumps({"unused.png": "Another.", **dict(reversed(texts.items()))}))
    main(
        ["describe", "--data", str(small_data), "--out", str(output_path), "--import", str(source), "--model", "Harmon"]
    )
    assert read_captions(output_path) == {
        name: [f"Café number {index}. It is open."] for index, name in enumerate(stimuli)
    }
    assert {row["model"] for row in read_records(output_path)} == {"Harmon"}


def test_clip_encodes_text_past_its_context():
    from open_clip import SimpleTokenizer

    clip, words = Clip("random"), len(SimpleTokenizer().encode(LONG_TEXT))
    complete, other_end, start = clip.texts(
        [LONG_TEXT, LONG_TEXT.removesuffix("apart.") + "away.", LONG_TEXT.partition(" Part b")[0]]
    )
    assert words > 77 and len(complete) == len(other_end) == 1 + words
    assert torch.allclose(complete[1 : len(start)].float(), start[1:].float(), atol=0.05)
    assert torch.equal(complete[1:-2], other_end[1:-2])
    assert not torch.equal(complete[-2], other_end[-2]) and not torch.equal(complete[0], other_end[0])


def train_small_gpt2(texts, directory):
    """A small GPT-2 trained on `texts`. The preset's own is random and frozen, so it can never learn to write them."""
    tokenizer = load_language_model("random", [texts]).tokenizer
    tokenizer.pad_token, end = tokenizer.eos_token, tokenizer.eos_token_id
    ids = tokenizer(
        [END + normalize_caption(text) + END for text in texts], padding=True, return_tensors="pt"
    ).input_ids
    sizes = {"vocab_size": len(tokenizer), "n_embd": 32, "n_layer": 1, "n_head": 2}
    torch.manual_seed(0)
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=end, eos_token_id=end)).eval()
    optimizer = torch.optim.Adam(gpt2.parameters(), lr=0.01)
    for step in range(100):
        optimizer.zero_grad()
        gpt2(ids[step % 60 :: 60], labels=ids[step % 60 :: 60]).loss.backward()
        optimizer.step()
    gpt2.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def test_long_text_is_trained_and_decoded_whole(data, tmp_path, monkeypatch):
    dataset, source = PreparedDataset(data), tmp_path / "long.json"
    long = {
        name: f"{LONG_TEXT} {captions[0]}" for name, captions in zip(dataset.stimuli, dataset.captions(dataset.stimuli))
    }
    source.write_text(json.dumps(long))
    targets = yomind.describe(data, tmp_path / "targets.jsonl", import_file=source)
    source.write_text(json.dumps({name: f"{text} That is all." for name, text in long.items()}))
    descriptions = yomind.describe(data, tmp_path / "descriptions.jsonl", import_file=source)

    labels, collate = [], Collator.__call__
    monkeypatch.setattr(Collator, "__call__", lambda *args: labels.append((b := collate(*args))["labels"]) or b)
    options = {"subjects": ["sim01"], "max_steps": 2, "learning_rate": 1e-4, "disable_tqdm": True}
    options["language_model"] = train_small_gpt2(list(long.values()), tmp_path / "gpt2")
    run = yomind.train(data, tmp_path / "run", "tiny", descriptions=descriptions, targets=targets, **options)
    trained = load_trained_model(run)

    first = f"{long[dataset.trials('sim01', 'train').stimulus[0]]} That is all."
    assert (
        len(ClipCache("random").read_tokens(f"text {hash_text(first)}")) == len(Clip("random").texts([first])[0]) > 77
    )
    label_texts = trained.processor.batch_decode([row[row >= 0] for row in labels[0]], skip_special_tokens=True)
    assert label_texts and set(label_texts) <= {normalize_caption(text).strip() for text in long.values()}
    fmri = trained.load_test_trials(dataset)[0].average_repeats().fmri[:2]
    greedy = trained.model.generate(fmri=fmri, subject="sim01", num_beams=1)
    for text in trained.processor.batch_decode(greedy, skip_special_tokens=True):
        assert text.startswith(f"p{LONG_TEXT[1:]} A ")
    assert all(LONG_TEXT[-200:] in caption.text for caption in decode_captions(trained, "sim01", fmri))
