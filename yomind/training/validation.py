"""The validation stimuli of a training: the examples that select a checkpoint, and the scores for the card."""

import math

from modeling_yomind import YoMindProcessor
from yomind.core.caption_overlap.scorer import OverlapScorer
from yomind.core.trials import load_corrected_trials
from yomind.trained_models.captioning import decode_captions
from yomind.trained_models.loading import TrainedModel
from yomind.trained_models.record import ScoreTable
from yomind.training.corpus import Corpus, TokenizedCaptions
from yomind.training.examples import Example, TrialSample, TrialSampler

MAX_EXAMPLES = 512
SCORED_CAPTIONS = 128


class ValidationSet:
    """Each subject's validation trials, averaged over the repeats of a stimulus."""

    def __init__(self, corpus: Corpus, processor: YoMindProcessor) -> None:
        self.corpus = corpus
        self.averages = {
            subject.name: load_corrected_trials(corpus.data, subject.name, "validation", processor).average_repeats()
            for subject in corpus.subjects
        }

    def build_examples(self, captions: TokenizedCaptions) -> list[Example]:
        """Return up to `MAX_EXAMPLES` evenly spaced examples. Subjects get different captions of a stimulus."""
        examples = []
        for subject_index, (subject, averages) in enumerate(self.averages.items()):
            for index, fmri in zip(self.corpus.get_indices(averages.stimuli), averages.fmri):
                caption = captions[index][subject_index % len(captions[index])]
                examples.append(Example([TrialSample(subject, fmri, index)], caption, TrialSampler.collate_values))
        return examples[:: math.ceil(len(examples) / MAX_EXAMPLES)]

    def compute_scores(self, trained: TrainedModel) -> ScoreTable:
        """Score a sample of the stimuli, and a control that assigns each caption to another stimulus."""
        captions, references = [], []
        count = max(2, SCORED_CAPTIONS // len(self.averages))
        for subject, (stimuli, fmri) in self.averages.items():
            if stimuli:
                captions += [caption.text for caption in decode_captions(trained, subject, fmri[:count])]
                references += [self.corpus.targets[index] for index in self.corpus.get_indices(stimuli[:count])]
        scorer = OverlapScorer(references)
        systems = {"model": captions, "shuffled": captions[1:] + captions[:1]}
        return ScoreTable(
            captions=len(captions), scores={name: scorer.compute_values(texts) for name, texts in systems.items()}
        )
