"""A loss over every way to cut a target into word pieces (Hannun et al., 2020). It is not RNN-T."""

import sys
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor, nn

from asr.criteria.base import Criterion, PackedTargets, PathScores, checked_lengths, rounded_width
from asr.criteria.kernels import backend_for
from asr.criteria.kernels.picking import pick
from asr.criteria.lattice import NONE, Lattice, PackedLattice, spelling
from asr.support.native import gpu
from asr.support.native.gpu import to_device


class Transducer(Criterion):
    """A criterion whose targets index graphemes. Its classes are `tokens`, then any blank.

    `transition_params` holds, for `ngram` 1, one score per class; for 2, the N start scores, the
    N x N moves as [from, to], one unused score and the N end scores.
    """

    def __init__(
        self,
        tokens: Sequence[str],
        graphemes_to_index: Mapping[str, int],
        blank: str = "none",
        allow_repeats: bool = True,
        ngram: int = 0,
    ) -> None:
        super().__init__()
        if blank not in ("none", "optional", "forced") or ngram not in (0, 1, 2):
            raise ValueError("blank must be 'none', 'optional' or 'forced', and ngram 0, 1 or 2.")
        if not allow_repeats and blank != "optional":
            raise ValueError("allow_repeats=False needs blank='optional'.")
        self.forced, self.allow_repeats, self.ngram = blank == "forced", allow_repeats, ngram
        self.silent = None if blank == "none" else len(tokens)
        self.num_outputs = classes = len(tokens) if blank == "none" else len(tokens) + 1
        self._pieces = _PieceTrie(tokens, graphemes_to_index)
        if ngram:
            size = classes if ngram == 1 else (classes + 1) ** 2
            self.transition_params = nn.Parameter(torch.zeros(size))

    def loss(self, emissions: Tensor, labels: Sequence[Tensor], lengths: Tensor | None) -> Tensor:
        lengths = checked_lengths(emissions, lengths)
        if len(labels) != len(emissions):
            raise ValueError(f"There are {len(labels)} targets for a batch of {len(emissions)}.")
        scores, transitions = self.path_scores(emissions, lengths)
        lattice = labels.lattice if isinstance(labels, PackedTargets) else None
        for_gpu = gpu.takes_triton(scores)
        if lattice is None or (for_gpu and not lattice.exits.numel()):
            lattice = self._packed_lattice(labels, for_gpu)
        classes, sources = (to_device(part, scores.device).long() for part in lattice[:2])
        backend = backend_for("sum_lattice", scores, sources.shape[2])
        if transitions is None:
            losses = -backend.sum_lattice(scores, scores.new_zeros(sources.shape), lattice, lengths)
        else:
            before = classes.gather(1, sources.clamp_min(0).flatten(1)).view_as(sources)
            moves = (1 + classes[:, None]) * self.num_outputs + before
            arcs = pick(transitions.flatten(), moves.flatten()).view_as(sources)
            spelled = backend.sum_lattice(scores, arcs, lattice, lengths)
            everything = backend_for("sum_paths", scores).sum_paths(scores, transitions, lengths)
            losses = everything - spelled
        return losses.masked_fill(losses == torch.inf, torch.inf).to(scores.dtype)

    def pack_batch(
        self, targets: Sequence[Tensor], for_gpu: bool, rounded: bool = False
    ) -> PackedTargets:
        return PackedTargets(targets, self._packed_lattice(targets, for_gpu, rounded), rounded)

    def path_scores(self, emissions: Tensor, lengths: Tensor) -> PathScores:
        classes = self.num_outputs
        if emissions.shape[2] != classes:
            raise ValueError(f"The emissions need {classes} classes, not {emissions.shape[2]}.")
        scores = emissions.to(torch.promote_types(emissions.dtype, torch.float32))
        frames = torch.arange(scores.shape[1], device=scores.device)[:, None]
        scores = scores.masked_fill(frames >= lengths[:, None, None], 0)
        if self.ngram < 2:  # The score of all paths is then a product over the frames.
            scores = scores + self.transition_params if self.ngram else scores
            return PathScores(scores.log_softmax(-1), None)
        start, moves, _, end = self.transition_params.split([classes, classes**2, 1, classes])
        scores = scores + (frames == 0) * start + (frames == lengths[:, None, None] - 1) * end
        return PathScores(scores, F.pad(moves.view(classes, classes).T, (0, 0, 1, 0)))

    def lattice(self, target: Tensor) -> Lattice:
        return self._spelling(self._pieces.match([target])[0])

    def fits(self, target: Tensor, num_frames: int) -> bool:
        # Letter by letter is the longest way, and usually there is room even for that.
        if 0 < 2 * len(target) < num_frames:
            (letters,) = self._pieces.match([target], longest=1)
            if (letters[1:] != NONE).all():
                return True
        return 0 < self.min_frames(target) <= num_frames

    def min_frames(self, target: Tensor) -> int:
        """Return the fewest frames that can spell a target, or `sys.maxsize` if no tokens can."""
        _, (sources,), (starts,), (ends,), _ = (part.tolist() for part in self.lattice(target))
        fewest: list[int] = []
        for state, before in enumerate(zip(*sources)):
            arrivals = [fewest[source] + 1 for source in before if NONE != source != state]
            fewest.append(1 if starts[state] else min([sys.maxsize, *arrivals]))
        ending = [count for count, is_end in zip(fewest, ends) if is_end]
        return min(ending, default=sys.maxsize if len(target) else 0)

    def _packed_lattice(
        self, targets: Sequence[Tensor], for_gpu: bool, rounded: bool = False
    ) -> PackedLattice:
        lattices = [self._spelling(pieces) for pieces in self._pieces.match(targets)]
        states = rounded_width(max(lattice.labels.size for lattice in lattices)) if rounded else 1
        return Lattice.stack(lattices, states).packed(with_exits=for_gpu)

    def _spelling(self, pieces: ndarray) -> Lattice:
        return spelling(pieces, self.silent, self.forced, self.allow_repeats)


class _PieceTrie:
    """The tokens as a trie over grapheme indices, with its edges as sorted keys."""

    def __init__(self, tokens: Sequence[str], graphemes_to_index: Mapping[str, int]) -> None:
        self.gap = max(graphemes_to_index.values(), default=0) + 1  # An index that no token holds.
        self.base = self.gap + 1
        edges: dict[int, int] = {}
        classes = {}
        for index, token in enumerate(tokens):
            if token and all(grapheme in graphemes_to_index for grapheme in token):
                node = 0
                for grapheme in token:
                    key = node * self.base + graphemes_to_index[grapheme]
                    node = edges.setdefault(key, len(edges) + 1)
                classes[node] = index
        dead = len(edges) + 1  # The node in which a failed match stays.
        self.keys = np.array([*sorted(edges), sys.maxsize])
        self.nodes = np.array([*(edges[key] for key in sorted(edges)), dead])
        self.classes = np.array([classes.get(node, NONE) for node in range(dead + 1)])

    def match(self, targets: Sequence[Tensor], longest: int = sys.maxsize) -> list[ndarray]:
        """Return [length + 1, sizes] for each target: the token of each size that ends there."""
        rows = [torch.as_tensor(target).tolist() for target in targets]
        if any(row and not 0 <= min(row) <= max(row) < self.gap for row in rows):
            raise ValueError(f"A target holds a grapheme outside 0..{self.gap - 1}.")
        units = np.array([unit for row in rows for unit in (*row, self.gap)], np.int64)
        columns: list[ndarray] = []
        nodes, dead = np.zeros(len(units) + 1, np.int64), self.nodes[-1]
        while len(columns) < longest and (nodes != dead).any():
            keys = nodes[:-1] * self.base + units
            edges = self.keys.searchsorted(keys)
            nodes[0], nodes[1:] = dead, np.where(self.keys[edges] == keys, self.nodes[edges], dead)
            columns.append(self.classes[nodes])
        return np.split(np.column_stack(columns)[:-1], np.cumsum([len(r) + 1 for r in rows]))[:-1]
