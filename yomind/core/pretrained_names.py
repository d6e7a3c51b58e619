"""Names of pretrained models, in a module that imports without torch."""

OPENAI_CLIP = "hf-hub:timm/vit_base_patch32_clip_224.openai"
RANDOM = "random"  # selects a small, randomly initialized CLIP or GPT-2
