"""Serve a run: a page to try it on, OpenAI's transcription API, and a review of transcripts."""

import argparse
import os
from pathlib import Path

from asr.support import cli, defaults, flags
from asr.support.flags import at_least, option, seconds
from asr.support.imports import import_extra

_LIMITS = defaults.ServingLimits()
_FLAGS = (
    flags.run(
        option(
            "--checkpoint_path",
            "the run folder, or two of them to compare",
            nargs="+",
            action="extend",
            dest="runs",
            metavar="RUN",
        )
    ),
    flags.LOAD_LAST,
    flags.INFERENCE,
    flags.DISABLE_CUDA,
    flags.section(
        "address",
        option("--host", "the address to listen on; any other needs an API key", str, "127.0.0.1"),
        option("--port", "the port to listen on; 0 takes a free one", at_least(0), 8000),
        option(
            "--api_key", "the key that clients must send (default: $ASR_API_KEY, which ps hides)"
        ),
        option("--certificate", "serve HTTPS with this certificate", Path, metavar="PEM"),
        option(
            "--private_key",
            "the certificate's key, if it is in a file of its own",
            Path,
            metavar="PEM",
        ),
    ),
    flags.section(
        "review",
        option("--review", "an audit, or a manifest of a model's labels", Path, metavar="FILE"),
        option(
            "--corrections",
            "where to keep the decisions (default: beside FILE)",
            Path,
            metavar="FILE",
        ),
        flags.DATA,
    ),
    flags.section(
        "limits",
        option("--max_upload_mb", "the largest upload", at_least(0, float), _LIMITS.max_upload_mb),
        seconds(
            "--max_audio_seconds", "the longest recording or stream", 1, _LIMITS.max_audio_seconds
        ),
        option(
            "--max_queue", "the most requests in work or waiting", at_least(1), _LIMITS.max_queue
        ),
        option("--max_streams", "the most live streams", at_least(0), _LIMITS.max_streams),
    ),
    flags.section("live speech", flags.CHUNK_SECONDS, flags.PAUSE_SECONDS),
    flags.SUBTITLES,
    flags.beam_search(),
)


def main(argv: list[str] | None = None) -> int:
    args = parse_flags(argv)
    for module in ("fastapi", "uvicorn", "python_multipart", "websockets"):
        import_extra(module, "serve", "asr.serve")

    from asr.serving.server import serve

    return serve(args)


def parse_flags(argv: list[str] | None) -> argparse.Namespace:
    parser = cli.make_parser("serve", __doc__, *_FLAGS)
    args = parser.parse_args(argv)
    _check_flags(parser, args)
    args.checkpoint_path = args.runs[0] if args.runs else None
    cli.add_run_arguments(parser, args)
    if args.api_key is None:
        args.api_key = os.environ.get("ASR_API_KEY") or None
    return args


def _check_flags(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    num_runs = len(args.runs or ())
    if num_runs > 2:
        parser.error("--checkpoint_path takes one run, or two to compare")
    if num_runs == 2 and args.config:
        parser.error("two runs each use their own config. Remove --config")
    for flag, needed in [
        ("corrections", "review"),
        ("data", "review"),
        ("private_key", "certificate"),
    ]:
        if getattr(args, flag) and not getattr(args, needed):
            parser.error(f"--{flag} goes with --{needed}. Add that")


if __name__ == "__main__":
    cli.run(main)
