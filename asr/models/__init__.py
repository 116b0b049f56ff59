"""Acoustic models: features [batch, bins, frames] in, emissions [batch, frames', classes] out."""

from asr.models.base import Model
from asr.models.conformer import Conformer
from asr.models.rnn import RNN
from asr.models.tds import TDS
from asr.models.tds2d import TDS2d

__all__ = ["RNN", "TDS", "Conformer", "Model", "TDS2d"]
