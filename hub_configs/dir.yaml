# The paper's table A6. DIR has no captions, so pass model-written ones as --targets.
extends: paper
model:
  num_patches: 7
recipe:
  regions: [V1, V2, V3, V4, LOC, FFA, PPA]
  mixing: category
