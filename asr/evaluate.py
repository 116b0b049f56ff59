"""Score a run's checkpoint on a split, and write its transcripts."""

from collections.abc import Sequence
from pathlib import Path

from asr import cli
from asr.errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("evaluate", __doc__, config=False)
    parser.add_argument("--checkpoint_path", help="the run folder (default: runs/<config name>)")
    parser.add_argument("--split", default="validation", help="default: %(default)s")
    parser.add_argument("--load_last", action="store_true", help="the last weights, not the best")
    cli.add_rank_flags(parser)
    args = parser.parse_args(argv)
    if not (args.checkpoint_path or args.config):
        parser.error("give --checkpoint_path, --config or both")
    folder = Path(args.checkpoint_path or Path("runs") / Path(args.config).stem)
    if not folder.is_dir():
        raise InputError(f"The run folder {folder} does not exist. Check --checkpoint_path.")
    if not (args.config or (folder / "config.json").exists()):
        raise InputError(f"{folder} has no config.json. Give the run's config with --config.")

    from asr.config import load_config
    from asr.engine.cluster import Cluster
    from asr.engine.evaluation import EvaluationJob
    from asr.engine.launcher import launch

    config = load_config(args.config or folder / "config.json", args.override)
    job = EvaluationJob(config, folder, args.split, best=not args.load_last)
    return launch(job, Cluster.from_flags(args))


if __name__ == "__main__":
    cli.run(main)
