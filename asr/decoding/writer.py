"""Decode windows with Whisper's decoder: stop its loops, and give its tokens times and scores."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asr.decoding.attention_times import TokenFrames, token_frames
from asr.decoding.hypothesis import Hypothesis, Writing
from asr.decoding.prompts import Prompts
from asr.decoding.search import BeamSearch
from asr.models.pretrained.encoder_decoder import EncoderDecoder
from asr.models.pretrained.hub import quiet_transformers
from asr.text.transcripts import Language

# A text loops once it ends in this many copies of some tokens, which together are this many.
_LOOP_COPIES, _LOOP_TOKENS = 4, 32


class _Text(NamedTuple):
    tokens: list[int]
    is_cut_short: bool
    nbest: list[tuple[str, float]]


class Writer:
    def __init__(self, model: EncoderDecoder, prompts: Prompts) -> None:
        self._model, self._prompts = model, prompts
        self._source = source = prompts.tokenizer.source
        self.suppressed = source.still_suppressed(model.generation["suppress_tokens"])
        # Without a list of the few heads that follow the speech, half of all heads stand in.
        num_heads = model.config.decoder_layers * model.config.decoder_attention_heads
        self._follows_speech = len(model.generation["alignment_heads"]) < num_heads / 2

    @torch.no_grad()
    def detect_languages(self, states: Tensor) -> Tensor:
        """Return the token of each window's likeliest language."""
        model, span = self._model, self._prompts.language_tokens
        assert span
        starts = torch.full((len(states), 1), self._source.start, device=states.device)
        return model.logits(model.read(starts, states)[:, 0], span).argmax(1) + span.start

    @torch.no_grad()
    def write(
        self,
        states: Tensor,
        num_frames: list[int],
        given: Sequence[tuple[str, str]],
        search: BeamSearch | None = None,
        keeps_states: bool = False,
    ) -> list[Hypothesis]:
        """Decode each window. `given` has its utterance's id and language, either maybe empty."""
        prompts, languages = self._prompts, self._languages(states, given)
        prefixes = [
            prompts.of_hotwords(search.hotwords_for(name) if search else ())
            + prompts.prefix(language.code)
            for (name, _), language in zip(given, languages)
        ]
        texts: dict[int, _Text] = {}
        for rows in _groups(prefixes, search.config.beam_size if search else 1):
            started = torch.tensor([prefixes[row] for row in rows], device=states.device)
            lengths = [num_frames[row] for row in rows]
            texts.update(zip(rows, self._generate(states[rows], lengths, started, search)))

        hypotheses = []
        for row, text in sorted(texts.items()):
            read = states[row], num_frames[row], prefixes[row], text.tokens
            (starts, ends, is_unheard), scores, no_speech = self._measure(*read)
            kept = states[row].float().numpy(force=True) if keeps_states else None
            doubts = no_speech, is_unheard and self._follows_speech, text.is_cut_short
            columns = np.array(text.tokens, int), starts, ends, scores
            writing = Writing(languages[row], *doubts, kept)
            hypotheses.append(Hypothesis(*columns, nbest=text.nbest, writing=writing))
        return hypotheses

    def _languages(self, states: Tensor, given: Sequence[tuple[str, str]]) -> list[Language]:
        known = [self._prompts.language_of(language, name) for name, language in given]
        unknown = [row for row, language in enumerate(known) if not language]
        codes = {token: code for code, token in self._source.languages.items()}
        detected = iter(self.detect_languages(states[unknown]).tolist() if unknown else ())
        return [language or Language(codes[next(detected)], "detected") for language in known]

    def _generate(
        self, states: Tensor, num_frames: list[int], prefixes: Tensor, search: BeamSearch | None
    ) -> Iterator[_Text]:
        source, start = self._source, prefixes.shape[1]
        num_beams = search.config.beam_size if search else 1
        count = min(search.config.nbest, num_beams) if search else 1

        def must_stop(sequences: Tensor, *_: object, **__: object) -> Tensor:
            limits = np.repeat(num_frames, len(sequences) // len(num_frames)).tolist()
            rows = zip(sequences[:, start:].tolist(), limits)
            stops = [len(row) > limit or loop_start(row) is not None for row, limit in rows]
            return torch.tensor(stops, device=sequences.device)

        with quiet_transformers():
            output = self._model.generate(
                states,
                prefixes,
                must_stop,
                num_beams=num_beams,
                num_return_sequences=count,
                output_scores=count > 1,
                max_length=self._prompts.most_tokens,
                suppress_tokens=[*self.suppressed, *range(source.end + 1, len(source.tokens))],
                begin_suppress_tokens=self._model.generation["begin_suppress_tokens"] or None,
                decoder_start_token_id=source.start,
                eos_token_id=source.end,
                pad_token_id=source.end,
            )
        rows = [[t for t in row if t != source.end] for row in output.sequences[:, start:].tolist()]
        room, as_words = self._prompts.most_tokens - start, self._prompts.tokenizer.decode
        for number, limit in enumerate(num_frames):
            span = slice(number * count, (number + 1) * count)
            texts = [without_runaway(row, limit) for row in rows[span]]
            is_cut_short = texts[0] != rows[span][0] or len(texts[0]) >= room
            scores = output.sequences_scores[span].tolist() if count > 1 else []
            yield _Text(texts[0], is_cut_short, list(zip(map(as_words, texts), scores)))

    def _measure(
        self, states: Tensor, num_frames: int, prefix: list[int], text: list[int]
    ) -> tuple[TokenFrames, np.ndarray, float]:
        """Read a text again for its times and scores. Return the probability of no speech too."""
        model, source = self._model, self._source
        tokens = torch.tensor(prefix + text, device=states.device)
        with model.watching_alignment() as heads:
            hidden = model.read(tokens[None], states[None])[0]
        no_speech = model.logits(hidden[prefix.index(source.start)]).softmax(0)[source.no_speech]
        first = len(prefix) - 1  # The position that predicts the first token of the text.
        scores = model.logits(hidden[first:-1], slice(source.end + 1)).log_softmax(1)
        scores = scores.gather(1, tokens[first + 1 :, None])[:, 0]
        by_layer = [(q[:, first:] @ k.mT).softmax(2).sum(0) for q, k in heads]
        attention = torch.stack(by_layer).float().sum(0) / sum(len(queries) for queries, _ in heads)
        written = [source.tokens[token] for token in text]
        frames = token_frames(attention.numpy(force=True), written, num_frames)
        return frames, scores.numpy(force=True), float(no_speech)


def _groups(prefixes: list[list[int]], num_beams: int) -> Iterator[list[int]]:
    """Group the rows whose prefixes are equally long. A beam's rows take memory as others do."""
    by_length, size = collections.defaultdict(list), max(len(prefixes) // num_beams, 1)
    for row, prefix in enumerate(prefixes):
        by_length[len(prefix)].append(row)
    for rows in by_length.values():
        yield from (rows[first : first + size] for first in range(0, len(rows), size))


def without_runaway(tokens: list[int], num_frames: int) -> list[int]:
    """Cut a text after the first copy of its first loop. Keep none of one that never ends."""
    for length in range(_LOOP_TOKENS, min(len(tokens), num_frames + 1) + 1):
        if (start := loop_start(tokens[:length])) is not None:
            return tokens[:start]
    return tokens if len(tokens) <= num_frames else []  # No one speaks a token in each frame.


def loop_start(tokens: list[int]) -> int | None:
    """If the tokens end in a loop, return where its second copy starts."""
    for period in range(1, len(tokens) // _LOOP_COPIES + 1):
        length = max(_LOOP_COPIES * period, _LOOP_TOKENS)
        if len(tokens) >= length and tokens[-length:-period] == tokens[period - length :]:
            return len(tokens) - length + period
    return None
