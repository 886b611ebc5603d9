"""The rules for the LSTM and the GRU."""

from typing import NamedTuple

from hotlayers._accelerate.rules.costs import Card, Mode


class Lstm(NamedTuple):
    steps: int
    batch: int
    hidden: int
    layers: int = 1
    directions: int = 1
    projects: bool = False
    is_packed: bool = False
    is_gru: bool = False


class _LstmLimits(NamedTuple):
    hidden: int
    """Of wider recurrent weights, too little stays on the chip."""
    projected_hidden: int
    """cuDNN takes longer for a projection, so there we win for wider layers too."""
    step_products: float
    """Batch * directions * hidden². Beyond it a step fills the card, and cuDNN is as fast."""


_LSTM_LIMITS = {
    "float16": _LstmLimits(2048, 2048, 1.4e8),
    "bfloat16": _LstmLimits(2048, 2048, 1.4e8),
    "tf32": _LstmLimits(1536, 2048, 1e8),
    "float32": _LstmLimits(1024, 1024, 1.7e7),
}
_TIMED_MULTIPROCESSORS = 132
_CUDNN_PERSISTENT_HIDDEN = 128
"""Up to here cuDNN has one launch for all steps too, unless it packs or projects."""
_WEIGHTS_PER_STEP = 2**19
"""We pack the weights on each call, and each step saves the time of this many."""
_LEAST_PERSISTENT_STEPS, _LEAST_PACKED_STEPS, _LEAST_STEPS = 128, 32, 8
"""Over all layers and directions. Shorter calls are bound by the host."""
_GRU_SHARE = 3 / 4
"""Our GRU costs nearly what our LSTM does, and cuDNN's has this share of its LSTM's products.
So the LSTM's limits apply to it with this margin."""


def is_short_lstm(steps: int, hidden: int, is_training: bool) -> bool:
    """Then it never pays, but under autocast. The steps are those of all layers and directions."""
    is_quick = hidden <= _CUDNN_PERSISTENT_HIDDEN and not is_training
    return steps < (_LEAST_PERSISTENT_STEPS if is_quick else _LEAST_STEPS)


def lstm_pays(lstm: Lstm, mode: Mode, card: Card) -> bool:
    if mode.precision == "float64":
        return False
    limits, share = _LSTM_LIMITS[mode.precision], card.multiprocessors / _TIMED_MULTIPROCESSORS
    is_persistent = lstm.hidden <= _CUDNN_PERSISTENT_HIDDEN and not (
        lstm.is_packed or lstm.projects
    )
    weights = lstm.directions * lstm.hidden**2
    widest = limits.projected_hidden if lstm.projects else limits.hidden
    if lstm.hidden**2 > widest**2 * min(share, 1):
        return False
    margin = _GRU_SHARE if lstm.is_gru else 1
    if lstm.batch * weights > limits.step_products * share * margin and not is_persistent:
        return False
    if mode.is_autocast:  # There torch copies all weights into a new buffer on each call.
        return True
    steps = int(lstm.steps * lstm.layers * lstm.directions * margin)
    if is_short_lstm(steps, lstm.hidden, mode.is_training) and not lstm.is_packed:
        return False
    if lstm.is_packed and steps < _LEAST_PACKED_STEPS:
        return False
    return weights <= _WEIGHTS_PER_STEP * lstm.steps * margin
