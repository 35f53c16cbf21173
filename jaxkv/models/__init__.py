"""One decoder for many families of language model, and their checkpoints."""

from jaxkv.models.checkpoint.hub import CheckpointError
from jaxkv.models.checkpoint.loading import load, load_config
from jaxkv.models.checkpoint.saving import save
from jaxkv.models.config import DecoderConfig
from jaxkv.models.decoder import Decoder

__all__ = ["CheckpointError", "Decoder", "DecoderConfig", "load", "load_config", "save"]
