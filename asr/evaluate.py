"""Score a run's checkpoint on a split, and analyse its errors."""

from collections.abc import Sequence

from asr import cli


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("evaluate", __doc__, config=False)
    cli.add_run_flags(parser)
    parser.add_argument("--split", default="validation", help="default: %(default)s")
    cli.add_beam_flags(parser).add_argument(
        "--tune", action="store_true", help="first find the two weights on the validation split"
    )
    cli.add_rank_flags(parser)
    args = parser.parse_args(argv)
    folder, searching = cli.used_run(parser, args), cli.beam_overrides(args)

    from asr.engine.cluster import Cluster
    from asr.engine.evaluation import EvaluationJob, Options
    from asr.engine.launcher import launch
    from asr.engine.trust import open_config

    overrides = args.override + searching
    config = open_config(folder, args.config, overrides, args.trust_code, reads_data=True)
    beam = bool(args.beam or args.tune or searching)
    job = EvaluationJob(config, folder, Options(args.split, not args.load_last, beam, args.tune))
    return launch(job, Cluster.from_flags(args))


if __name__ == "__main__":
    cli.run(main)
