"""The model's settings. The defaults are the paper's; presets override them."""

from dataclasses import field, fields
from difflib import get_close_matches
from typing import TypedDict, get_origin

from transformers import PreTrainedConfig

from .alignment import ALIGNMENTS, get_alignment_class
from .input_layers import INPUT_LAYERS, SubjectInput
from .private_hub import HubOption, PrivateHubMixin
from .rows import find_subject_index

FORMAT_VERSION = 2  # of a newly trained model; a loaded model keeps its version
CHOICES = {
    "input_layer": tuple(INPUT_LAYERS),
    "voxel_scaling": ("unit_length", "standard"),
    "patching": ("region", "even"),
    "alignment": tuple(dict.fromkeys(name for name, _ in ALIGNMENTS)),
}
# The only keys of transformers that are saved. Its others change between releases.
HUB_KEYS = {"model_type", "architectures", "auto_map", "custom_pipelines", "dtype", "transformers_version"}

type Derived[T] = T  # marks a field that training derives from the data, CLIP or the tokenizer


class SubjectRecord(TypedDict):
    """An entry of `YoMindConfig.subjects`."""

    name: str
    voxels: int  # the number of input columns
    patch_sizes: list[int]
    patch_names: list[str]  # the region of each voxel patch
    fingerprint: str  # of the voxels' positions, order and units
    grid: list[int] | None  # the volume's shape, if the voxels have coordinates
    affine: list[list[float]] | None
    units: str
    adapter_rank: int  # 0 unless the subject was added after training
    # The model's `bank_stimuli`, `seen_hashes` and `max_caption_tokens` when the subject was added.
    known_stimuli: int
    seen_hashes: int
    max_caption_tokens: int


class YoMindConfig(PrivateHubMixin, PreTrainedConfig):
    """Sizes and choices of a Yo'Mind model.

    Attributes:
        input_layer: How voxels become features: `learned` (a ViT's patch embedding) or `ridge` (a closed-form
            regression to CLIP features).
        voxel_scaling: `standard` z-scores each voxel; `unit_length` scales each region of each trial to length 1.
        patching: How voxels are grouped into patches: `region` splits the largest regions or joins the smallest to
            reach `num_patches`; `even` makes equal parts.
        num_patches: The number of voxel patches.
        feature_width: The output width of the input layer. For `learned`, it must equal `encoder_width`.
        encoder_width: The hidden size of the fMRI transformer.
        encoder_layers: The number of layers of the fMRI transformer.
        encoder_heads: The number of attention heads of the fMRI transformer.
        encoder_dropout: The dropout probability in the fMRI transformer.
        alignment: How fMRI tokens are aligned to CLIP: `transport` (optimal transport), `uniform` (a flat plan),
            `global` (MindGPT), `top_k` (Mind-SA) or `none`.
        alignment_weight: The weight of the alignment loss.
        centre_elements: Subtract the mean image patch and the mean word from CLIP's elements.
        element_smoothing: The standard deviation, in image patches, of a Gaussian blur of the image elements.
        epsilon: The entropic regularization of Sinkhorn. A smaller value gives a sparser plan.
        sinkhorn_iterations: The maximum number of Sinkhorn iterations.
        initial_dustbin_cost: The initial value of the learned cost of leaving a token or an element unmatched.
        top_k_elements: The number of elements that `top_k` alignment selects.
        max_positions: The decoder's maximum sequence length. Only for a `random` language model.
        decoder_width: The decoder's hidden size. Only for a `random` language model.
        decoder_layers: The decoder's number of layers. Only for a `random` language model.
        decoder_heads: The decoder's number of attention heads. Only for a `random` language model.
        cross_head_width: The width of each of the decoder's cross-attention heads.
        max_caption_tokens: The maximum caption length. With `targets`, or if the preset has no value, it is the
            length of the longest training caption.
        search_width: The number of beams of the default decoding.
        bfloat16_generation: On a CPU with bfloat16 instructions, decode with a bfloat16 copy of the weights.
        consensus: Keep a bank of the training captions, and choose the caption with the best expected CIDEr. It
            needs the `ridge` input layer.
        consensus_weight: The weight of the caption bank's loss.
        fluency_weight: The weight of the decoder's log-probability, against expected CIDEr, in choosing a caption.
        mixture_neighbors: The number of training stimuli whose captions are mixed into the decoder's distribution.
            0 uses GPT-2 alone.
    """

    model_type = "yomind"

    format_version: Derived[int] = FORMAT_VERSION
    subjects: Derived[list[SubjectRecord]] = field(default_factory=list)
    seen_hashes: Derived[int] = 0

    input_layer: str = "learned"
    voxel_scaling: str = "unit_length"
    patching: str = "region"
    num_patches: int = 8
    feature_width: int = 768

    encoder_width: int = 768
    encoder_layers: int = 16
    encoder_heads: int = 16
    encoder_dropout: float = 0.0

    alignment: str = "transport"
    alignment_weight: float = 1.0
    clip_width: Derived[int] = 512
    image_grid: Derived[int] = 7  # 0 when the semantic set holds no image
    centre_elements: bool = False
    element_smoothing: float = 0.0
    epsilon: float = 1.0
    sinkhorn_iterations: int = 100
    initial_dustbin_cost: float = 0.0
    top_k_elements: int = 16

    vocab_size: Derived[int] = 50257
    max_positions: int = 1024
    decoder_width: int = 768
    decoder_layers: int = 12
    decoder_heads: int = 12
    cross_head_width: int = 4
    end_token: Derived[int] = 50256
    prompt_tokens: Derived[list[int]] = field(default_factory=list)
    max_caption_tokens: int = 25
    search_width: int = 3
    bfloat16_generation: bool = True

    consensus: bool = False
    consensus_weight: float = 1.0
    fluency_weight: float = 0.0
    mixture_neighbors: int = 0
    bank_stimuli: Derived[int] = 0
    bank_captions: Derived[int] = 0
    bank_tokens: Derived[int] = 0

    def __post_init__(self, **kwargs: HubOption) -> None:
        super().__post_init__(**kwargs)
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"This model has format version {self.format_version}, and this Yo'Mind reads up to "
                f"{FORMAT_VERSION}. Upgrade Yo'Mind."
            )
        for key in kwargs.keys() & vars(self).keys() - HUB_KEYS:
            if not key.startswith("_") and not hasattr(PreTrainedConfig(), key):
                matches = get_close_matches(key, self.list_field_names(), n=1)
                hint = (
                    f"Did you mean {matches[0]!r}?"
                    if matches
                    else f"The keys are {', '.join(self.list_field_names())}."
                )
                raise ValueError(f"Unknown config key {key!r}. {hint}")
        for key, choices in CHOICES.items():
            if getattr(self, key) not in choices:
                raise ValueError(f"{key} is {getattr(self, key)!r}; choose one of {', '.join(choices)}.")
        for key in ("num_patches", "epsilon", "sinkhorn_iterations", "search_width", "max_caption_tokens"):
            if getattr(self, key) <= 0:
                raise ValueError(f"{key} is {getattr(self, key)}; it must be above 0.")
        if self.encoder_width % self.encoder_heads:
            raise ValueError(f"encoder_width {self.encoder_width} must be a multiple of {self.encoder_heads} heads.")
        get_alignment_class(self.alignment, self.input_layer)  # raises for a pair that has no class
        self.input_layer_class.validate_config(self)

    @classmethod
    def list_field_names(cls) -> list[str]:
        """Return the names of the fields that are not inherited from transformers."""
        return [each.name for each in fields(cls) if each.name not in PreTrainedConfig.__dataclass_fields__]

    @classmethod
    def get_settable_types(cls) -> dict[str, type]:
        """Return the type of each field that is not `Derived`."""
        types = {key: cls.__dataclass_fields__[key].type for key in cls.list_field_names()}
        return {key: annotation for key, annotation in types.items() if get_origin(annotation) is not Derived}

    def to_diff_dict(self) -> dict[str, HubOption]:
        """Return config.json's content. It has every field, so that a later default cannot change a saved model."""
        return {key: value for key, value in self.to_dict().items() if key in HUB_KEYS.union(self.list_field_names())}

    @property
    def input_layer_class(self) -> type[SubjectInput]:
        return INPUT_LAYERS[self.input_layer]

    @property
    def subject_names(self) -> list[str]:
        return [subject["name"] for subject in self.subjects]

    def get_subject_index(self, name: str | None = None) -> int:
        return find_subject_index(name, self.subject_names)

    def get_subject(self, name: str | None = None) -> SubjectRecord:
        """Return the record of subject `name`, or of the only subject if it is None. Raise `ValueError` otherwise."""
        return self.subjects[self.get_subject_index(name)]
