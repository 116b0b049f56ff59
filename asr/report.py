"""Write one HTML page that compares finished and running jobs."""

from pathlib import Path

from asr.runs.outputs import check_outputs
from asr.support import cli, flags
from asr.support.errors import InputError
from asr.support.files import write_output
from asr.support.imports import import_extra
from asr.support.ledger import is_signed, signed

_FLAGS = (
    flags.option("runs", "a run folder, or a folder of runs", Path, nargs="+", metavar="RUN"),
    flags.output("the HTML file to write", "report.html"),
    flags.NO_AUDIO,
)


def main(argv: list[str] | None = None) -> int:
    args = cli.make_parser("report", __doc__, *_FLAGS).parse_args(argv)
    if args.output.is_file() and args.output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{args.output} exists, and is no HTML file. Choose another --output.")
    check_outputs([args.output], args.overwrite or is_signed(args.output))
    import_extra("matplotlib", "report", "asr.report")

    from asr.reporting.page.render import render
    from asr.runs.summary import summarise_runs

    runs = summarise_runs(args.runs, with_audio=not args.no_audio)
    write_output(args.output, signed(render(runs)))
    print(f"Wrote {args.output}.")
    return 0


if __name__ == "__main__":
    cli.run(main)
