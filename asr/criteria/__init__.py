"""Sequence criteria: losses with their gradients, and Viterbi decoders."""

from asr.criteria.asg import ASG, asg_loss, asg_viterbi
from asr.criteria.base import Criterion
from asr.criteria.ctc import CTC, ctc_loss
from asr.criteria.rnnt import rnnt_loss, tdt_loss
from asr.criteria.transducer import Transducer

__all__ = [
    "ASG",
    "CTC",
    "Criterion",
    "Transducer",
    "asg_loss",
    "asg_viterbi",
    "ctc_loss",
    "rnnt_loss",
    "tdt_loss",
]
