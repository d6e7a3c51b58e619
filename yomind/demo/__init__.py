"""A self-contained demonstration on drawn scenes and simulated subjects."""
