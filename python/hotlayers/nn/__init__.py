"""Modules with the arguments and state dicts of their namesakes in torch.nn."""

from hotlayers.nn._lstm import LSTM

__all__ = ["LSTM"]
