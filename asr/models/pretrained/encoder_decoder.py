"""Whisper with its own decoder."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models.base import Augment, compilable, lengths_or_full
from asr.models.pretrained.adapters import add_low_rank
from asr.models.pretrained.encoder import AudioModel, first_of, first_top_block
from asr.models.pretrained.hub import Architecture
from asr.models.pretrained.whisper import PaddedWhisper


class EncoderDecoder(AudioModel):
    """Maps audio [batch, 1, samples] to the states of a whole window, which the decoder reads.

    The output lengths count only the frames of the audio. `name` is where the weights come from;
    with None they are left for a state dict to fill.
    """

    def __init__(
        self,
        architecture: Architecture,
        name: str | None,
        dropout: float = 0.0,
        lora_rank: int | None = None,
        top_blocks: int | None = None,
    ) -> None:
        super().__init__()
        first_top = first_top_block(depth := architecture.depth(), top_blocks)
        with torch.random.fork_rng([]):  # The adapters start alike, wherever the weights come from.
            source = architecture.build(dropout, name, with_head=True)
        self.config, self.generation = source.config, architecture.generation or {}
        self.encoder, self.decoder = PaddedWhisper(source.model, depth), source.model.decoder
        source.proj_out = _TiedOutput(self.decoder)
        source.generation_config = type(source.generation_config)()
        vars(self)["_source"] = source  # It shares all its layers, so it must not be a child.
        if lora_rank:
            add_low_rank(self.encoder, lora_rank, first_top, self.decoder.layers)
        if top_blocks:
            for part in [self.encoder.convs, *self.encoder.layers[:first_top]]:
                part.requires_grad_(False)

    def forward(
        self, features: Tensor, lengths: Tensor | None = None, augment: Augment | None = None
    ) -> tuple[Tensor, Tensor]:
        lengths, encoder = lengths_or_full(features, lengths), self.encoder
        learns = self.training and any(weight.requires_grad for weight in encoder.parameters())
        if encoder.training != learns:  # A frozen encoder gets no dropout.
            encoder.train(learns)
        if features.is_cpu and not self.training:  # One window's activations stay in the caches.
            rows = zip(features.split(1), lengths.split(1))
            states = torch.cat([encoder.window_states(*row, None) for row in rows])
        else:
            states = encoder.window_states(features, lengths, augment)
        return states, self.output_lengths(lengths)

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return self.encoder.output_lengths(lengths)

    def blocks(self) -> list[nn.Module]:
        return [*self.encoder.layers, *self.decoder.layers]

    def half_precision_blocks(self, device: torch.device) -> list[nn.Module]:
        # On a CPU, PyTorch's layer norm refuses half weights.
        return self.blocks() if device.type == "cuda" else []

    def methods_to_compile(self) -> list[tuple[nn.Module, str]]:
        # The decoder's layers would compile anew for each state of their cache.
        return [(part, "forward") for layer in self.encoder.layers for part in compilable(layer)]

    def read(self, tokens: Tensor, states: Tensor) -> Tensor:
        """Return the decoder's output after each of the tokens [batch, length].

        Padding comes last, where causal attention never sees it. The library's own pass would read
        from the device to build a mask.
        """
        decoder = self.decoder
        hidden = decoder.embed_tokens(tokens) + decoder.embed_positions.weight[: tokens.shape[1]]
        hidden = F.dropout(hidden, decoder.dropout, self.training)
        for layer in decoder.layers:
            hidden = first_of(layer(hidden, None, states))
        return decoder.layer_norm(hidden)

    def logits(self, hidden: Tensor, tokens: slice = slice(None)) -> Tensor:
        return F.linear(hidden, self.decoder.embed_tokens.weight[tokens]).float()

    def generate(self, states: Tensor, prefixes: Tensor, stop: Any, **settings: Any) -> Any:
        """Continue the prefixes by transformers' search, with these keys of a generation config."""
        library = importlib.import_module("transformers")
        return library.GenerationMixin.generate(
            self._source,
            encoder_outputs=library.modeling_outputs.BaseModelOutput(states),
            decoder_input_ids=prefixes,
            generation_config=library.GenerationConfig(**settings, return_dict_in_generate=True),
            stopping_criteria=library.StoppingCriteriaList([stop]),
        )

    @contextlib.contextmanager
    def watching_alignment(self) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """Collect the queries and keys of the heads that follow the speech, layer by layer.

        Each is [heads, positions, size], and comes from a `read` of one row in this block.
        """
        config, found = self.config, list[tuple[Tensor, Tensor]]()
        heads, queries = self.generation["alignment_heads"], list[Tensor]()

        def watch(attention: Any, chosen: list[int]) -> list[Any]:
            def split(output: Tensor) -> Tensor:
                by_head = output[0].unflatten(1, (config.decoder_attention_heads, -1))
                return by_head[:, chosen].transpose(0, 1).float()

            return [
                attention.q_proj.register_forward_hook(
                    lambda _, __, output: queries.append(split(output) * attention.scaling)
                ),
                attention.k_proj.register_forward_hook(
                    lambda _, __, output: found.append((queries.pop(), split(output)))
                ),
            ]

        with contextlib.ExitStack() as hooks:
            for number, layer in enumerate(self.decoder.layers):
                if chosen := [head for place, head in heads if place == number]:
                    for hook in watch(layer.encoder_attn, chosen):
                        hooks.enter_context(hook)
            yield found


class _TiedOutput(nn.Module):
    """The last layer. It looks its weights up at each call, since FSDP replaces them."""

    def __init__(self, decoder: nn.Module) -> None:
        super().__init__()
        self.decoder: Any = decoder

    def forward(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.decoder.embed_tokens.weight)
