"""The caption metrics as a module for Hugging Face's `evaluate`: `evaluate.load(caption_metrics.PATH)`."""

from pathlib import Path

PATH = str(Path(__file__).parent)
