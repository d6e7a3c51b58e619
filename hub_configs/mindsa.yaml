# The hard-masking baseline (Mind-SA): the fMRI CLS token regresses the mean of 16 chosen image patches.
extends: paper
model:
  alignment: top_k
  top_k_elements: 16
recipe:
  modalities: [image]
