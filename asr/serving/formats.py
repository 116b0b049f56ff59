"""Write a transcript in the response formats of OpenAI's transcription API."""

import math
import statistics
import zlib
from collections.abc import Collection
from typing import Any

from fastapi import Response

from asr.reporting import subtitles
from asr.serving.responses import json_response
from asr.support.defaults import SubtitleStyle
from asr.support.files import as_bytes
from asr.text.transcripts import Transcript

FORMATS = ("json", "text", "srt", "vtt", "verbose_json")

_SEGMENT_STYLE = SubtitleStyle(line_length=300, lines=1, min_cue_seconds=0, max_cue_seconds=30)


def respond(
    transcript: Transcript,
    form: str,
    style: SubtitleStyle,
    granularities: Collection[str] = (),
    language: str | None = None,
) -> Response:
    """`language` is reported unless the model names one itself."""
    if form == "text":
        return _plain(f"{transcript}\n")
    if form == "srt":
        return _plain(subtitles.as_srt(subtitles.cues_of(transcript, style)))
    if form == "vtt":
        return _plain(subtitles.as_vtt(subtitles.cues_of(transcript, style)))
    usage = {"type": "duration", "seconds": math.ceil(transcript.seconds)}
    answer: dict[str, Any] = {"text": transcript.text, "usage": usage}
    if form == "verbose_json":
        code = transcript.language.code if transcript.language else language or "unknown"
        answer |= {"task": "transcribe", "language": code, "duration": round(transcript.seconds, 3)}
        if "word" in granularities:
            answer["words"] = word_rows(transcript)
        if "segment" in granularities or not granularities:
            cues = enumerate(subtitles.cues_of(transcript, _SEGMENT_STYLE))
            answer["segments"] = [_segment(number, cue, transcript) for number, cue in cues]
    return json_response(answer)


def word_rows(transcript: Transcript) -> list[dict[str, Any]]:
    return [word._asdict() for word in transcript.words]


def _segment(number: int, cue: subtitles.Cue, transcript: Transcript) -> dict[str, Any]:
    """Describe a sentence or a stretch between pauses. Clients join segments without a space."""
    words, has_space = transcript.words[cue.words], transcript.spaced[cue.words.start]
    text = f" {cue.lines[0]}" if has_space else cue.lines[0]
    log_confidence = statistics.fmean(math.log(max(word.confidence, 1e-4)) for word in words)
    return {
        "id": number,
        "seek": 0,
        "start": words[0].start,
        "end": words[-1].end,
        "text": text,
        "tokens": [],
        "temperature": 0.0,
        "avg_logprob": round(log_confidence, 4),
        "compression_ratio": round(len(as_bytes(text)) / len(zlib.compress(as_bytes(text))), 4),
        "no_speech_prob": 0.0,
    }


def _plain(text: str) -> Response:
    return Response(as_bytes(text), media_type="text/plain")
