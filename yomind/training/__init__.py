"""From a prepared dataset to a model folder."""
