"""Modules with the arguments and state dicts of their namesakes in torch.nn."""

from hotlayers.nn._lstm import LSTM
from hotlayers.nn._norm import LayerNorm, RMSNorm

__all__ = ["LSTM", "LayerNorm", "RMSNorm"]
