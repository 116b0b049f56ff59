"""Report where an epoch's time went: the eight timers, each rank's table, and the bottleneck."""

from collections.abc import Sequence
from statistics import fmean
from typing import TypedDict

from asr.reporting.tables import as_columns


class PhaseTime(TypedDict):
    mean_ms: float
    p95_ms: float
    share: float  # The percentage of the epoch's training time.


class RankTime(TypedDict):
    phases: dict[str, PhaseTime]
    train_ms: float
    validation_ms: float
    audio_seconds: float
    padding_share: float
    peak_memory_mb: float
    flops_per_second: float  # Counts the model's products, without padding or recomputation.
    peak_flops_per_second: float  # Measured with one large product on the same device.
    starved_share: float  # The percentage of passes in which the GPU waited for launches.
    replayed_share: float  # The percentage of passes that CUDA graphs replayed.
    seconds_a_step: float  # The mean padded audio of this rank's share of an update.
    fallbacks: dict[str, str]  # Why each kernel, or `GRAPHS`, fell back to its slow path.


GRAPHS = "cuda_graphs"

# The phases of a step, in order, under the timer of the `Timing Info` line that covers each.
TIMERS = {
    "ds_fetch": ("ds_fetch", "features"),
    "model_fwd": ("model_fwd",),
    "crit_fwd": ("crit_fwd",),
    "bwd": ("bwd", "wait"),
    "optim": ("optim",),
    "metrics": ("metrics", "callbacks"),
}
PHASES = tuple(phase for phases in TIMERS.values() for phase in phases)

_ADVICE = {
    "ds_fetch": ("waits for data", "raise data.num_workers"),
    "features": ("prepares features", "set data.cache_features, or raise optim.batch_size"),
    "crit_fwd": (
        "runs the criterion",
        "a new head would be faster with a larger stride or fewer tokens",
    ),
    "optim": ("updates the weights", "raise optim.batch_size or optim.accumulate"),
    "metrics": ("decodes for the meters", "use a larger stride or fewer tokens"),
    "callbacks": ("saves and logs", "raise checkpoint.every_steps or log.every_steps"),
}
_NOTABLE_SHARE, _SMALL_SHARE = 15, 5
_LEAST_GROWTH = 1.5
_STARVED_SHARE = 50
_RANKS_PER_TABLE = 4
_FULL_SHARE_OF_PEAK = 0.3  # What a step is assumed to reach on a GPU that never waits.


def timer_means(ranks: Sequence[RankTime]) -> dict[str, float]:
    """Average each timer over the ranks, in milliseconds a step (an epoch for the two totals)."""
    means = {
        timer: fmean(sum(rank["phases"][phase]["mean_ms"] for phase in phases) for rank in ranks)
        for timer, phases in TIMERS.items()
    }
    means["train_total"] = fmean(rank["train_ms"] for rank in ranks)
    means["test_total"] = fmean(rank["validation_ms"] for rank in ranks)
    return means


def audio_speed(ranks: Sequence[RankTime]) -> float:
    """Return the seconds of audio that all ranks together train on in a second."""
    return 1e3 * sum(r["audio_seconds"] for r in ranks) / max(r["train_ms"] for r in ranks)


def table(ranks: Sequence[RankTime]) -> str:
    titles = ["phase", *PHASES, "audio s/s", "padding", "peak memory", "FLOP/s"]
    if any(rank["replayed_share"] for rank in ranks):  # If not, zip drops the last cells.
        titles.append("replayed")
    columns = [_column(number, rank) for number, rank in enumerate(ranks)]
    names = [f"  {title}" for title in titles]
    return "\n".join(
        as_columns(zip(names, *columns[first : first + _RANKS_PER_TABLE]), justify="right")
        for first in range(0, len(ranks), _RANKS_PER_TABLE)
    )


def _column(number: int, rank: RankTime) -> list[str]:
    times = (rank["phases"][phase] for phase in PHASES)
    return [
        f"rank {number}: mean ms, p95, share",
        *(f"{time['mean_ms']:.2f} {time['p95_ms']:8.2f} {time['share']:5.1f}%" for time in times),
        f"{audio_speed([rank]):,.0f}",
        f"{rank['padding_share']:.1f}%",
        f"{rank['peak_memory_mb']:,.0f} MB",
        _flops(rank),
        f"{rank['replayed_share']:.0f}%",
    ]


def _flops(rank: RankTime) -> str:
    done, peak = rank["flops_per_second"], rank["peak_flops_per_second"]
    if not peak:
        return "not counted"
    unit, prefix = (1e12, "T") if peak >= 1e13 else (1e9, "G")
    return f"{done / unit:,.1f} {prefix}, {100 * done / peak:.0f}% of {peak / unit:,.0f} {prefix}"


def fallbacks(ranks: Sequence[RankTime]) -> list[str]:
    """Explain each kernel that some rank replaced with its reference, and unused CUDA graphs."""
    reasons = {name: why for rank in ranks for name, why in rank["fallbacks"].items()}
    return [
        f"Slow path: steps run without CUDA graphs, as {why}"
        if name == GRAPHS
        else f"Slow path: {name} runs its PyTorch reference, as {why}"
        for name, why in reasons.items()
    ]


def bottleneck(ranks: Sequence[RankTime]) -> str:
    """Describe the bottleneck, with the setting that would help most."""
    return _diagnose(ranks)[1]


def bottleneck_name(ranks: Sequence[RankTime]) -> str:
    """Name the bottleneck. The name stays the same while only its figures change."""
    return _diagnose(ranks)[0]


def _diagnose(ranks: Sequence[RankTime]) -> tuple[str, str]:
    shares = [{name: time["share"] for name, time in rank["phases"].items()} for rank in ranks]
    share, number, phase = max(
        (row[phase], -number, phase) for number, row in enumerate(shares) for phase in _ADVICE
    )
    # A graph is recorded between the phases.
    recording = max(100 - sum(row.values()) for row in shares)
    if recording >= _NOTABLE_SHARE and any(rank["replayed_share"] for rank in ranks):
        return "recording", (
            f"Bottleneck: recording CUDA graphs takes up to {recording:.0f}% of the epoch. It ends "
            "once each shape of batch has been met twice."
        )
    starved, slowest = max((rank["starved_share"], -n) for n, rank in enumerate(ranks))
    # Waiting for launches swells every phase on the device, but for the wait for data.
    if starved >= _STARVED_SHARE and not (phase == "ds_fetch" and share >= _NOTABLE_SHARE):
        rank = ranks[-slowest]
        flops, peak = rank["flops_per_second"], rank["peak_flops_per_second"]
        more = " With log.timing_table=true, this line says how much."
        if flops:
            more = _batch_advice(ranks, _FULL_SHARE_OF_PEAK * peak / flops)
        graphs = "" if rank["replayed_share"] else "set optim.cuda_graphs=true, or "
        return "launches", (
            f"Bottleneck: the GPU of rank {-slowest} waits for the host's launches in "
            f"{starved:.0f}% of the passes: {graphs}give each pass more audio, with a higher "
            "optim.batch_seconds (or batch_size) and optim.max_seconds_per_rank=auto."
            f"{more}"
        )
    if share >= _NOTABLE_SHARE:
        doing, advice = _ADVICE[phase]
        # An update's time is fixed, so its share is `_SMALL_SHARE` once the rest grows this much.
        growth = share / max(100 - share, 1) * (100 - _SMALL_SHARE) / _SMALL_SHARE
        more = _batch_advice(ranks, growth) if phase == "optim" else ""
        return phase, (
            f"Bottleneck: rank {-number} {doing} {share:.0f}% of the step ({phase}): {advice}."
            f"{more}"
        )
    # The others wait for the slowest rank, so what it waits for is the exchange itself.
    waits = [phases["wait"] for phases in shares]
    if max(waits) - min(waits) >= _NOTABLE_SHARE:
        return "slow rank", (
            f"Bottleneck: the others wait for rank {waits.index(min(waits))} up to "
            f"{max(waits):.0f}% of the step (wait): check its device, or make optim.batch_size a "
            "larger multiple of the number of ranks."
        )
    if min(waits) >= _NOTABLE_SHARE:
        # The exchange is hidden once the backward pass lasts as long as it does.
        backward = fmean(phases["bwd"] for phases in shares)
        return "exchange", (
            f"Bottleneck: exchanging gradients takes {min(waits):.0f}% of the step (wait): "
            "raise optim.batch_size or optim.accumulate, or set distributed.gradient_precision to "
            f"bf16.{_batch_advice(ranks, 1 + min(waits) / max(backward, 1))}"
        )
    model = fmean(phases["model_fwd"] + phases["bwd"] for phases in shares)
    return "model", (
        f"Bottleneck: the model takes {model:.0f}% of the step (model_fwd, bwd), as it should: "
        "optim.precision and optim.compile may shorten it."
    )


def _batch_advice(ranks: Sequence[RankTime], growth: float) -> str:
    """Suggest a global batch that is `growth` times the present one, to two digits."""
    if not (seconds := sum(rank["seconds_a_step"] for rank in ranks)):
        return ""
    advised = float(f"{seconds * max(growth, _LEAST_GROWTH):.2g}")
    return (
        f" An optim.batch_seconds of about {advised:.0f} would fill the devices; an update has "
        f"{seconds:.0f} s now."
    )
