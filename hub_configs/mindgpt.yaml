# The global baseline (MindGPT): the fMRI CLS token regresses CLIP's.
extends: paper
model:
  alignment: global
recipe:
  modalities: [image]
