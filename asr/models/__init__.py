"""Acoustic models: features [batch, bins, frames] in, emissions [batch, frames', classes] out."""

from asr.models.base import Model
from asr.models.rnn import RNN
from asr.models.tds import TDS
from asr.models.tds2d import TDS2d

__all__ = ["RNN", "TDS", "Model", "TDS2d"]
