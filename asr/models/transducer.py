"""A transducer's predictor and joiner, which any encoder can feed."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models.layers import Dropout


class Predictor(nn.Module):
    """Maps the labels so far to a vector. The blank is the first label of every utterance."""

    state_size: int  # A search keeps this many numbers for each hypothesis, zeros at first.

    def __init__(self, num_classes: int, width: int, projected: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(num_classes, width)
        self.dropout = Dropout(dropout)
        self.projection = nn.Linear(projected, width)

    def forward(self, labels: Tensor, counts: Tensor) -> Tensor:
        """Map labels [batch, steps] to the prediction after each, [batch, steps, width]."""
        hidden = self.run(self.dropout(self.embedding(labels), counts))
        return self.projection(self.dropout(hidden, counts))

    def step(self, labels: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Take one more label [batch]. Return the predictions and the next states."""
        hidden, states = self.run_step(self.embedding(labels), states)
        return self.projection(hidden), states

    def run(self, embedded: Tensor) -> Tensor:
        raise NotImplementedError

    def run_step(self, embedded: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class LSTMPredictor(Predictor):
    def __init__(self, num_classes: int, width: int, num_layers: int, dropout: float) -> None:
        super().__init__(num_classes, width, width, dropout)
        self.lstm = nn.LSTM(width, width, num_layers, batch_first=True)
        self.state_size = 2 * num_layers * width

    def run(self, embedded: Tensor) -> Tensor:
        if embedded.is_meta:
            return self.lstm(embedded)[0]
        with torch.autocast(embedded.device.type, enabled=False):
            return self.lstm(embedded.float())[0]

    def run_step(self, embedded: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        # For one step, the libraries would take longer to rearrange the weights than to use them.
        before, after = iter(states.split(self.lstm.hidden_size, 1)), []
        for layer in range(self.lstm.num_layers):
            gates = sum(
                F.linear(
                    inputs,
                    getattr(self.lstm, f"weight_{kind}_l{layer}"),
                    getattr(self.lstm, f"bias_{kind}_l{layer}"),
                ).float()
                for kind, inputs in [("ih", embedded), ("hh", next(before))]
            )
            let_in, keep, candidate, let_out = torch.chunk(torch.as_tensor(gates), 4, 1)
            cell = keep.sigmoid() * next(before) + let_in.sigmoid() * candidate.tanh()
            embedded = let_out.sigmoid() * cell.tanh()
            after.append(torch.cat([embedded, cell], 1))
        return embedded, torch.cat(after, 1)


class StatelessPredictor(Predictor):
    """Sees only the last `context` labels (Ghodsi et al., 2020)."""

    def __init__(self, num_classes: int, width: int, context: int, dropout: float) -> None:
        super().__init__(num_classes, width, context * width, dropout)
        self.context, self.state_size = context, context * width

    def run(self, embedded: Tensor) -> Tensor:
        padded, steps = F.pad(embedded, (0, 0, self.context - 1, 0)), embedded.shape[1]
        return torch.cat([padded[:, back : back + steps] for back in range(self.context)], 2)

    def run_step(self, embedded: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        states = torch.cat([states[:, embedded.shape[1] :], embedded], 1)
        return states, states


class TransducerHead(nn.Module):
    """The blank is the last class. For TDT, the joiner's further outputs score the durations.

    A decoder writes at most `max_symbols` labels at one frame. `ctc` is an optional second head.
    """

    blank_penalty = 0.0  # `join` takes this off the blank's logit, and the loss does not.

    def __init__(
        self, predictor: Predictor, num_durations: int, max_symbols: int, with_ctc: bool
    ) -> None:
        super().__init__()
        num_classes, width = predictor.embedding.weight.shape
        self.blank, self.num_durations = num_classes - 1, num_durations
        self.max_symbols = max_symbols
        self.predictor = predictor
        self.joiner = nn.Linear(width, num_classes + num_durations)
        self.ctc = nn.Linear(width, num_classes) if with_ctc else None

    def predict(self, labels: Tensor, counts: Tensor) -> Tensor:
        """Return the predictions before each of these padded labels and after the last."""
        return self.predictor(F.pad(labels, (1, 0), value=self.blank), counts + 1)

    def start(self, batch: int) -> tuple[Tensor, Tensor]:
        """Return the predictions and the predictor's states before the first label."""
        states = self.joiner.bias.new_zeros(batch, self.predictor.state_size)
        return self.predictor.step(torch.full((batch,), self.blank, device=states.device), states)

    def join(self, frames: Tensor, predictions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of the classes and those of the durations, in float32."""
        logits = self.joiner((frames + predictions).relu()).float()
        if self.blank_penalty:
            logits = logits - self.penalties()
        return logits[..., : self.blank + 1], logits[..., self.blank + 1 :]

    def penalties(self) -> Tensor:
        outputs = torch.arange(self.joiner.out_features, device=self.joiner.bias.device)
        return (outputs == self.blank) * self.blank_penalty
