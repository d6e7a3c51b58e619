# Our best captioner, sized for a laptop. docs/choices.md gives the reason for each value.
model:
  input_layer: ridge
  voxel_scaling: standard
  feature_width: 224
  encoder_width: 256
  encoder_layers: 1
  encoder_heads: 4
  encoder_dropout: 0.3
  alignment: transport
  alignment_weight: 0.1
  centre_elements: true
  element_smoothing: 1.0
  epsilon: 0.03
  initial_dustbin_cost: 0.65
  cross_head_width: 16
  consensus: true
  consensus_weight: 10.0
  mixture_neighbors: 32
  search_width: 6
recipe:
  mixing: repeats
  trials_per_caption: 4
  min_steps: 150
training:
  per_device_train_batch_size: 16
  num_train_epochs: 1
  learning_rate: 2.0e-3
  weight_decay: 0.1
  warmup_steps: 20
  lr_scheduler_type: linear
