# Yo'Mind as published. docs/choices.md says where each value comes from.
model:
  input_layer: learned
  voxel_scaling: unit_length
  patching: region
  num_patches: 8
  feature_width: 768
  encoder_width: 768
  encoder_layers: 16
  encoder_heads: 16
  alignment: transport
  epsilon: 1.0
  sinkhorn_iterations: 100
  cross_head_width: 4
  max_caption_tokens: 25
  search_width: 3
recipe:
  prompt: This image shows
  remove_drift: false
  split_first: [early]
training:
  per_device_train_batch_size: 32  # on the paper's four GPUs, a batch of 128
  num_train_epochs: 40
  learning_rate: 1.0e-4
  weight_decay: 1.0e-4
  lr_scheduler_type: constant
