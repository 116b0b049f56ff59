"""Write a config's corpus as WebDataset tar shards, which train with little seeking."""

import tempfile
from pathlib import Path

from asr.support import cli, flags
from asr.support.errors import InputError
from asr.support.files import writing

_FLAGS = (
    flags.CONFIG,
    flags.option("--output", "a new or empty folder for the shards", Path, required=True),
    flags.SPLITS,
    flags.option("--shard_size", "the utterances in each shard", flags.at_least(1), 5000),
)


def main(argv: list[str] | None = None) -> int:
    args = cli.make_parser("pack", __doc__, *_FLAGS).parse_args(argv)
    output = args.output.resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{args.output} is not an empty folder. Choose another --output.")

    from asr.data.corpus import shards
    from asr.data.protocol import open_dataset
    from asr.runs.run import load_config

    config = load_config(args.config, args.override)
    data = open_dataset(config.data, config.seed, evaluation=config.evaluation)
    splits = data.utterance_splits("asr.pack")
    if config.data.mix:
        raise InputError("Shards hold no weights. Pack each corpus of data.mix by itself.")
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=f".{output.name}-") as scratch:
            folder, written = Path(scratch) / "shards", {}
            folder.mkdir()
            for split in args.splits or splits.names():
                corpus, name = splits.usable(split), Path(split).name
                if split == "train":
                    corpus = splits.without_held_out(corpus)
                else:
                    corpus = splits.without_repeats(corpus, split)
                skip = config.data.on_error == "skip"
                written[name] = shards.write_split(corpus, folder, name, args.shard_size, skip)
                print(f"{split}: {len(corpus):,} utterances in {len(written[name]):,} shards")
            shards.write_listing(folder, written)
            folder.replace(output)
    print(f"Train on them with data.dataset=webdataset data.data_path={args.output}")
    return 0


if __name__ == "__main__":
    cli.run(main)
