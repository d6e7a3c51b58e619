"""`reconstruct` from end to end, through a tiny random Stable Diffusion."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import yomind
from dataset_scripts.store import PreparedDataset
from yomind.cli import main
from yomind.trained_models.captioning import decode_captions
from yomind.trained_models.loading import load_trained_model

diffusers = pytest.importorskip("diffusers", reason="needs the reconstruct extra")

from yomind.reconstruction.diffusion import StableDiffusion  # noqa: E402
from yomind.reconstruction.settings import Settings  # noqa: E402

SMALL_SETTINGS = {"size": 16, "output_size": 32, "steps": 2, "samples": 2, "max_train_images": 12}


@pytest.fixture(scope="module")
def diffusion_directory(tmp_path_factory):
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    torch.manual_seed(0)
    letters = [letter + end for letter in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")]
    vocabulary = {token: index for index, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    text = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    shared = {"layers_per_block": 1, "norm_num_groups": 4}
    directory = tmp_path_factory.mktemp("stable")
    diffusers.StableDiffusionImg2ImgPipeline(
        vae=diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 3,
            up_block_types=["UpDecoderBlock2D"] * 3,
            block_out_channels=[8] * 3,
            **shared,
        ),
        unet=diffusers.UNet2DConditionModel(
            down_block_types=["DownBlock2D"],
            up_block_types=["UpBlock2D"],
            block_out_channels=[8],
            cross_attention_dim=8,
            sample_size=64,
            attention_head_dim=2,
            **shared,
        ),
        text_encoder=CLIPTextModel(CLIPTextConfig(vocab_size=len(vocabulary), bos_token_id=0, eos_token_id=1, **text)),
        tokenizer=CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77),
        scheduler=diffusers.PNDMScheduler(steps_offset=1, skip_prk_steps=True),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(directory)
    return directory


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call of the pipeline."""
    recorded_calls, call = [], diffusers.StableDiffusionImg2ImgPipeline.__call__

    def record_call(self, **arguments):
        recorded_calls.append(arguments | {"scheduler": type(self.scheduler)})
        return call(self, **arguments)

    monkeypatch.setattr(diffusers.StableDiffusionImg2ImgPipeline, "__call__", record_call)
    return recorded_calls


class MeanColor(torch.nn.Module):
    """A substitute for Inception."""

    def forward(self, images):
        return images.float().mean((2, 3))


def read_records(output_directory):
    return [json.loads(line) for line in (output_directory / "reconstructions.jsonl").read_text().splitlines()]


def test_diffusion_starts_from_the_latents_with_the_decoded_caption(run, data, diffusion_directory, calls, tmp_path):
    options = {"diffusion_model": diffusion_directory, "max_images": 10, "clip": "random", "fid": MeanColor()}
    results = yomind.reconstruct(run, data, tmp_path, subjects=["sim02", "sim01"], **options, **SMALL_SETTINGS)
    assert results == json.loads((tmp_path / "metrics.json").read_text()) and not results["skipped"]

    trained, records = load_trained_model(run), read_records(tmp_path)
    stimuli, fmri = trained.load_test_trials(PreparedDataset(data), ["sim02"])[0].average_repeats()
    assert [row["stimulus"] for row in records[:10]] == stimuli[:10]
    assert [call["prompt"] for call in calls[:10]] == [
        caption.text for caption in decode_captions(trained, "sim02", fmri[:10])
    ]
    start = Image.open(tmp_path / records[3]["latents"]["files"][0]).resize((32, 32), Image.Resampling.LANCZOS)
    assert np.array_equal(calls[3]["image"], [start, start])
    recipe = {"strength": 0.8, "guidance_scale": 5.0, "eta": 0.0, "scheduler": diffusers.DDIMScheduler}
    assert recipe.items() <= calls[0].items()
    assert [Image.open(tmp_path / name).size for name in records[0]["diffusion"]["files"]] == [(32, 32)] * 2

    summary = results["stages"]["diffusion"]
    assert list(summary["mean"]) == ["ssim", "two_way_pixels", "clip_score", "two_way_clip", "clip_text_10way", "fid"]
    for subject, scores in summary["subjects"].items():
        ssim_values = [row["diffusion"]["ssim"] for row in records if row["subject"] == subject]
        assert scores["ssim"]["low"] < scores["ssim"]["value"] == pytest.approx(np.mean(ssim_values))
    fids = [scores["fid"]["value"] for scores in summary["subjects"].values()]
    assert summary["mean"]["fid"] == {"value": pytest.approx(np.mean(fids))}
    page = (tmp_path / "report.html").read_text()
    assert page.count('<article class="card"') == 20 and page.count('role="img"') == 60 and "Simulated" in page
    assert (results["model"], results["dataset"]) == ("run", "data") and str(run) not in page


def test_samples_depend_on_caption_and_stimulus(diffusion_directory):
    start = Image.new("RGB", (16, 16), "red")
    diffusion = StableDiffusion(Settings(str(diffusion_directory), output_size=16, steps=3, samples=1))
    first, repeated, reworded, reseeded = (
        diffusion.sample_images(start, *step)[0].tobytes()
        for step in (("a ball", "1"), ("a ball", "1"), ("the sea", "1"), ("a ball", "2"))
    )
    assert first == repeated and first not in (reworded, reseeded)


def test_interrupted_reconstruction_resumes(run, data, diffusion_directory, calls, tmp_path, monkeypatch):
    options = {"diffusion_model": diffusion_directory, "subjects": ["sim01"], "max_images": 3, **SMALL_SETTINGS}
    yomind.reconstruct(run, data, tmp_path / "whole", **options)
    output_directory, decode_latent = tmp_path / "out", StableDiffusion.decode_latent

    def decode_or_interrupt(self, latent):
        if len(calls) == 5:
            raise KeyboardInterrupt
        return decode_latent(self, latent)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StableDiffusion, "decode_latent", decode_or_interrupt)
        yomind.reconstruct(run, data, output_directory, **options)
    assert not list(output_directory.glob("[!.]*"))
    monkeypatch.delattr(StableDiffusion, "encode_images")
    yomind.reconstruct(run, data, output_directory, **options)
    assert len(calls) == 6 and read_records(output_directory) == read_records(tmp_path / "whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "whole"]


def test_latents_are_fitted_on_training_images_and_beat_the_control(
    run, data, diffusion_directory, tmp_path, monkeypatch, capsys
):
    """Pixels replace latents, as a random autoencoder's images would be uninformative."""
    from yomind.reconstruction.reconstructor import ImageReconstructor

    encoded, encode = [], ImageReconstructor.encode_stimuli
    monkeypatch.setattr(
        ImageReconstructor, "encode_stimuli", lambda self, stimuli: encoded.extend(stimuli) or encode(self, stimuli)
    )
    monkeypatch.setattr(
        StableDiffusion,
        "encode_images",
        lambda self, images: torch.tensor(np.stack([image.resize((16, 16)) for image in images])).flatten(1).float(),
    )
    monkeypatch.setattr(
        StableDiffusion,
        "decode_latent",
        lambda self, latent: Image.fromarray(latent.clamp(0, 255).byte().view(16, 16, 3).numpy()),
    )
    paths = [
        "--model",
        str(run),
        "--data",
        str(data),
        "--out",
        str(tmp_path),
        "--vae",
        str(diffusion_directory / "vae"),
    ]
    main(["reconstruct", *paths, "--latents_only", "--subjects", "sim01", "--size", "16"])

    results = json.loads((tmp_path / "metrics.json").read_text())
    assert sorted(encoded) == sorted(set(PreparedDataset(data).trials("sim01", "train").stimulus))
    score = results["stages"]["latents"]["mean"]["two_way_pixels"]
    assert score["shuffled"]["low"] < 50 < score["low"] and score["value"] > score["shuffled"]["high"]
    assert f"{score['value']:.2f}" in capsys.readouterr().out
    assert list(results["stages"]) == ["latents"]
    assert "random CLIP" in results["skipped"]["clip_score"] and "set fid" in results["skipped"]["fid"]


def test_unavailable_metrics_are_skipped_and_fid_file_runs_no_code(run, data, diffusion_directory, tmp_path):
    class PickleWithSideEffect:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save(PickleWithSideEffect(), tmp_path / "weights.pth")
    options = {
        "vae": diffusion_directory / "vae",
        "latents_only": True,
        "max_images": 3,
        "clip": "random",
        **SMALL_SETTINGS,
    }
    with pytest.raises(OSError, match="could not be loaded"):
        yomind.reconstruct(run, data, tmp_path / "out", fid=tmp_path / "weights.pth", **options)
    assert not (tmp_path / "ran").exists()
    results = yomind.reconstruct(run, data, tmp_path / "out", **options)
    assert "got 3" in results["skipped"]["clip_text_10way"]
    assert list(results["stages"]["latents"]["mean"]) == ["ssim", "two_way_pixels", "clip_score", "two_way_clip"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"regions": ["V9"]}, "no region"),
        ({"subjects": ["nobody"]}, "nobody"),
        ({"size": 100}, "multiple of 8"),
        ({"steps": 1}, "number of steps"),
        ({"guidance": float("inf")}, "guidance is inf"),
        ({"max_images": 1}, "2 or more"),
        ({"fid": "absent.pth"}, "no file absent.pth"),
    ],
)
def test_invalid_input_is_refused_before_loading_diffusion(run, data, tmp_path, monkeypatch, options, message):
    monkeypatch.delattr("yomind.reconstruction.reconstructor.StableDiffusion")
    with pytest.raises((ValueError, OSError), match=message):
        yomind.reconstruct(run, data, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_overwrite_replaces_reconstructions_and_preserves_other_images(run, data, diffusion_directory, tmp_path):
    options = {
        "vae": diffusion_directory / "vae",
        "latents_only": True,
        "subjects": ["sim01"],
        "overwrite": True,
        **SMALL_SETTINGS,
    }
    (tmp_path / "images").mkdir()
    (tmp_path / "images/stimulus.png").write_text("user")
    for count in (3, 2):
        yomind.reconstruct(run, data, tmp_path, max_images=count, **options)
        assert len(list((tmp_path / "images").iterdir())) == count + 1
        (tmp_path / ".yomind-reconstruction.json").unlink()  # as if written by 0.1.0
    assert (tmp_path / "images/stimulus.png").read_text() == "user"


def test_metrics_of_another_command_are_never_replaced(run, data, tmp_path):
    (tmp_path / "metrics.json").write_text('{"conditions": {}}')
    with pytest.raises(FileExistsError, match="never replaced"):
        yomind.reconstruct(run, data, tmp_path, overwrite=True)


def test_steps_of_replaced_weights_are_not_reused(run, data, diffusion_directory, tmp_path, monkeypatch):
    vae = shutil.copytree(diffusion_directory / "vae", tmp_path / "vae")
    options = {
        "vae": vae,
        "latents_only": True,
        "subjects": ["sim01"],
        "max_images": 2,
        "max_train_images": 5,
        **SMALL_SETTINGS,
    }
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("yomind.reconstruction.report.write_results", None)
        yomind.reconstruct(run, data, tmp_path / "resumed", **options)
    weights_path = next(vae.glob("*.safetensors"))
    save_file({name: -weight for name, weight in load_file(weights_path).items()}, weights_path)
    for name in ("resumed", "clean"):
        yomind.reconstruct(run, data, tmp_path / name, **options)
    assert read_records(tmp_path / "resumed") == read_records(tmp_path / "clean")
