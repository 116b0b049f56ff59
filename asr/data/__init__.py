"""Turn a corpus on disk into batches. A dataset module needs only the names exported here."""

from asr.data.protocol import protocol_classes
from asr.data.readers.columns import read_list
from asr.data.readers.source import MissingSplit, Source
from asr.data.utterance import Audio, Utterance

__all__ = ["Audio", "MissingSplit", "Source", "Utterance", "protocol_classes", "read_list"]
