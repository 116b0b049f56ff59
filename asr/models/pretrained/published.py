"""The CTC head that a model was published with, and its tokens."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from asr.models.base import with_new_classes, zero_padding
from asr.models.pretrained.encoder import Steps, attention_bias, first_of, lengths_after, within
from asr.text import WORDSEP


def tokens_of(tokenizer: Any, num_classes: int, are_phones: bool) -> tuple[list[str], int | None]:
    """What each class but the blank writes, and the blank. A class without a token gets its number.

    The vocabulary wins over the added tokens, which were saved with another language's numbers.
    """
    added = {n: t for t, n in tokenizer.get_added_vocab().items() if t not in tokenizer.encoder}
    names = added | {number: token for token, number in tokenizer.encoder.items()}
    blank = next((n for n in range(num_classes) if names.get(n) == tokenizer.pad_token), None)
    start, tokens = WORDSEP if are_phones else "", dict[str, None]()
    for number in range(num_classes):
        if number == blank:
            continue
        token = names.get(number, "")
        if token == tokenizer.word_delimiter_token or (token == " " and WORDSEP not in tokens):
            token = WORDSEP
        elif token.strip():
            token = start + (token.lower() if tokenizer.do_lower_case and not are_phones else token)
        tokens[token if token.strip() and token not in tokens else f"{start}<class_{number}>"] = (
            None
        )
    return list(tokens), blank


def take_head(head: nn.Linear, blank: int, num_classes: int) -> nn.Linear:
    """With its blank last, as our CTC has it, and rows for any further tokens before that."""
    order = [*(row for row in range(head.out_features) if row != blank), blank]
    places = list(range(head.out_features - 1))
    ours = nn.Linear(head.in_features, num_classes)
    ours.load_state_dict(
        {
            name: with_new_classes(rows[order], places, num_classes)
            for name, rows in head.state_dict().items()
        }
    )
    return ours


class LengthAdapter(nn.Module):
    """The strided layers that some models have between their encoder and their last layer."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.feed_forward = getattr(source, "intermediate_ffn", None)
        self.projection, self.layers = nn.Sequential(), nn.ModuleList()
        if adapter := getattr(source, "adapter", None):
            self.projection.extend(filter(None, [adapter.proj, adapter.proj_layer_norm]))
            self.layers = adapter.layers
        strided = [next(m for m in x.modules() if isinstance(m, nn.Conv1d)) for x in self.layers]
        self.steps: Steps = [
            (conv.kernel_size[0] - 2 * int(conv.padding[0]), conv.stride[0]) for conv in strided
        ]

    def forward(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        if self.feed_forward:
            hidden = hidden + self.feed_forward(hidden) / 2
        hidden = self.projection(hidden)
        for layer, step in zip(self.layers, self.steps):
            shorter = lengths_after([step], lengths)
            hidden, lengths = _shorten(layer, hidden, lengths, shorter), shorter
        return hidden

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return lengths_after(self.steps, lengths)


def _shorten(layer: Any, hidden: Tensor, lengths: Tensor, shorter: Tensor) -> Tensor:
    def gated(conv: nn.Module, inputs: Tensor) -> Tensor:
        return F.glu(conv(zero_padding(inputs, lengths, 1).transpose(1, 2)), 1).transpose(1, 2)

    if hasattr(layer, "conv"):  # That of wav2vec 2.0. The rest is w2v-BERT's.
        return gated(layer.conv, hidden)
    residual = gated(layer.residual_conv, layer.residual_layer_norm(hidden))
    hidden = gated(layer.self_attn_conv, layer.self_attn_layer_norm(hidden))
    bias = attention_bias(within(hidden, shorter)[:, None], hidden.dtype)
    hidden = residual + layer.self_attn_dropout(
        first_of(layer.self_attn(hidden, attention_mask=bias))
    )
    return hidden + layer.ffn(layer.ffn_layer_norm(hidden))
