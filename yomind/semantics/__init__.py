"""Semantic sets: CLIP elements of images and text, and model-written descriptions."""
