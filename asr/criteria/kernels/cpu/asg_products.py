"""Compute ASG's sum over all paths for transitions that spread too widely for float32."""

import torch
from torch import Tensor

from asr.criteria.kernels.asg_parts import AllPaths

# The widest spread of transition scores that `sum_all` computes exactly: a path's
# weight may fall by e**-300 and be raised by as much again within float64's range.
MAX_SPREAD = 300.0


def sum_all(emissions: Tensor, transitions: Tensor, lengths: Tensor) -> AllPaths:
    """Sum over all paths, with one float64 matrix product per frame and direction.

    With W = exp(moves), p = exp(emissions) and each alpha scaled to sum to one:
        arriving[t] = W @ alpha[t - 1]          alpha[t] = arriving[t] * p[t] / scale[t]
        credit[t]   = occupancy[t] / arriving[t]
        occupancy[t - 1] = alpha[t - 1] * (credit[t] @ W)
    Since any class may follow any other, `arriving` never underflows however sharp p is.
    """
    frames = emissions.shape[1]
    time = torch.arange(frames, device=emissions.device)[:, None, None]
    padding = time >= lengths[:, None]
    top = transitions[1:].max().double()
    weight = (transitions[1:].double() - top).exp()

    scores = emissions.transpose(0, 1).double().contiguous().masked_fill_(padding, 0)
    scores[0] += transitions[0]
    peaks = scores.amax(-1, keepdim=True)
    alpha = scores.sub_(peaks).exp_()
    arriving, scales = torch.ones_like(alpha), torch.empty_like(peaks)
    alphas, arrivals, frame_scales = alpha.unbind(), arriving.unbind(), scales.unbind()
    for t in range(frames):
        if t:
            alphas[t].mul_(torch.mm(alphas[t - 1], weight.T, out=arrivals[t]))
        alphas[t].div_(torch.sum(alphas[t], -1, keepdim=True, out=frame_scales[t]))
    score = (scales.log() + peaks).masked_fill(padding, 0).sum((0, 2))
    score += top * (lengths - 1).clamp_min(0)

    ratio = alpha / arriving
    credit = ratio * (time == lengths[:, None] - 1)
    credits, ratios = credit.unbind(), ratio.unbind()
    for t in range(frames - 1, 0, -1):
        credits[t - 1].addcmul_(ratios[t - 1], credits[t] @ weight)
    occupancy = (credit * arriving).transpose(0, 1).float().contiguous()

    def count_moves(weights: Tensor) -> Tensor:
        weighted = (credit[1:] * weights[:, None]).flatten(0, 1)
        return weight * (weighted.T @ alpha[:-1].flatten(0, 1))

    return AllPaths(score, occupancy, count_moves)
