"""What ships to the Hub: the config, model, processor and pipeline. It needs only torch, NumPy and transformers."""

from .configuration_yomind import YoMindConfig
from .modeling_yomind import YoMindModel
from .pipeline_yomind import FmriToTextPipeline
from .processing_yomind import YoMindProcessor

__all__ = ["FmriToTextPipeline", "YoMindConfig", "YoMindModel", "YoMindProcessor"]
