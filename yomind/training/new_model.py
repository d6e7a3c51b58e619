"""The job of `train`: a new model around a frozen GPT-2."""

import torch
from torch import Tensor

from modeling_yomind import YoMindConfig, YoMindProcessor
from yomind.training.initialization import ModelSetup, create_model, get_input_fitter
from yomind.training.job import Job
from yomind.training.language import load_language_model, tokenize_captions


class NewModelJob(Job):
    def build_model(self, seed: int) -> ModelSetup:
        corpus, recipe = self.corpus, self.settings.recipe
        values = self.settings.model | {"clip_width": corpus.sets.width, "image_grid": corpus.sets.grid}
        language = load_language_model(recipe.language_model, corpus.targets[: corpus.training_count])
        prompt = language.tokenizer.encode(recipe.prompt.strip())
        values |= language.config | {"prompt_tokens": prompt}
        max_length = values.get("max_positions", YoMindConfig.max_positions) - len(prompt) - 2
        captions = tokenize_captions(language.tokenizer, corpus.targets, max_length)
        training_captions = captions[: corpus.training_count]
        if recipe.targets or "max_caption_tokens" not in values:
            values["max_caption_tokens"] = max(len(caption) for group in training_captions for caption in group)

        torch.manual_seed(seed)
        bank_captions = training_captions if values.get("consensus") else []
        model = create_model(values, corpus, bank_captions, corpus.hash_seen_data())
        model.decoder.load_state_dict(language.weights, strict=False)
        processor = YoMindProcessor(language.tokenizer, remove_drift=recipe.remove_drift)
        bank_indices = torch.arange(len(bank_captions)) if bank_captions else None
        return ModelSetup(model, processor, captions, bank_indices, corpus.sets)

    def fit_closed_form(self, setup: ModelSetup) -> list[Tensor]:
        fitter = get_input_fitter(setup.model.config)
        fitter.fit_shared(setup.model, self.corpus)
        return fitter.fit_subjects(setup, self.corpus)
