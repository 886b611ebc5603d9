"""Where our kernels pay, and where the module's own code is faster.

These are pure functions of a problem and a card. Times are microseconds on an H100.
`scripts/fit_rules.py` refits the convolutions' tables and measures the host's times.
The norms' figures and the LSTM's limits are bounds on sweeps of sizes and types.

Other cards have not been timed. They get the portable path's figures, beside a cuDNN that had
Hopper's instructions, which errs on the side of torch.
"""

from hotlayers._accelerate.rules.conv import (
    LEAST_RESIZED_ELEMENTS,
    BatchNorm,
    Carrier,
    Conv,
    Depthwise,
    batch_norm_pays,
    choose_convs,
    conv_terms,
    suits_channels_last,
)
from hotlayers._accelerate.rules.costs import Card, Mode, Precision
from hotlayers._accelerate.rules.norm import LEAST_NORM_BYTES, Norm, norm_pays, plan_pays
from hotlayers._accelerate.rules.recurrent import Lstm, is_short_lstm, lstm_pays

__all__ = [
    "LEAST_NORM_BYTES",
    "LEAST_RESIZED_ELEMENTS",
    "BatchNorm",
    "Card",
    "Carrier",
    "Conv",
    "Depthwise",
    "Lstm",
    "Mode",
    "Norm",
    "Precision",
    "batch_norm_pays",
    "choose_convs",
    "conv_terms",
    "is_short_lstm",
    "lstm_pays",
    "norm_pays",
    "plan_pays",
    "suits_channels_last",
]
