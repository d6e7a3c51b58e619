# For trying the pipeline in seconds. Its GPT-2 and CLIP are small and random, so nothing is downloaded.
extends: default
model:
  num_patches: 4
  feature_width: 28
  encoder_width: 32
  encoder_heads: 2
  encoder_dropout: 0.0
  decoder_width: 64
  decoder_layers: 2
  decoder_heads: 2
  search_width: 3
recipe:
  language_model: random
  clip: random
  min_steps: 60
training:
  learning_rate: 1.0e-2
  warmup_steps: 0
