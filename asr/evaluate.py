"""Score a run's checkpoint on a split or a new corpus, and analyse its errors."""

import functools
import json

from asr.support import cli, flags

_FLAGS = (
    flags.DATA,
    flags.split("validation"),
    flags.output("the folder for the results (default: under `eval` in the run)", metavar="FOLDER"),
    flags.option(
        "--by", "also score each value of these columns, such as age", nargs="+", metavar="COLUMN"
    ),
    flags.switch("--calibrate", "first calibrate the run's word confidences on validation"),
    flags.CHUNK_SECONDS,
    flags.INFERENCE,
    flags.beam_search(
        flags.switch("--tune", "first tune the search's weights on the validation split"),
        flags.switch("--save", "keep the tuned search in the run, as its default"),
    ),
    flags.RANKS,
)


def main(argv: list[str] | None = None) -> int:
    parser = cli.run_parser("evaluate", __doc__, *_FLAGS)
    args = cli.parse_for_run(parser, argv)
    if args.data and args.tune and not args.split:
        parser.error("--tune would tune on the data that it scores. Give --split, or tune first")
    if args.data and args.calibrate and not args.split:
        parser.error("--calibrate would fit the data that it scores. Give --split")
    if args.save and not args.tune:
        parser.error("--save keeps what --tune finds. Add --tune")
    if args.by:
        args.run["overrides"].append(f"data.score_by={json.dumps(args.by)}")

    from asr.distributed.launcher import launch_command
    from asr.evaluation.job import EvaluationOptions, evaluate
    from asr.runs.run import Run

    run, options = Run.open(**args.run), cli.options(EvaluationOptions, args)
    return launch_command(functools.partial(evaluate, run, options), args)


if __name__ == "__main__":
    cli.run(main)
