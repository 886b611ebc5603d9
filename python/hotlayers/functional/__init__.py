"""Operators as functions."""

from hotlayers.functional._sparse_conv import sparse_conv

__all__ = ["sparse_conv"]
