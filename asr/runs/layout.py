"""The names in a run folder. Nothing heavy is imported, so that any command can ask quickly."""

import fnmatch
from pathlib import Path

# Where the folder's config.json is the user's own file, the run keeps its config under this name.
RESOLVED_CONFIG = "config.resolved.json"
# What the weights need beside them, to be used.
DESCRIPTION = (
    *("config.json", RESOLVED_CONFIG, "text.json", "tokens.txt", "tokens.model", "lexicon.txt"),
    *("vocabulary.json", "lm.arpa", "holdout.json", "trained.npz"),
)
# What training and evaluation write.
RESULTS = (
    *("checkpoints", "*.checkpoint", "*.checkpoint.best", "metrics.jsonl", "eval"),
    *("provenance.json", "best.json", "worst.json", "tensorboard", "wandb"),
    *("decode.json", "decode-*.lm", "confidence.json"),
)


def config_path(run: Path) -> Path:
    return run / (RESOLVED_CONFIG if (run / RESOLVED_CONFIG).exists() else "config.json")


def holds_a_run(folder: Path) -> bool:
    patterns = ["model.checkpoint", "model.checkpoint.best", "checkpoints/epoch-*-step-*"]
    return any(any(folder.glob(pattern)) for pattern in patterns)


def run_that_owns(path: Path) -> Path | None:
    """The run that this file is part of. Its evaluations can be made again, and do not count."""
    path = path.resolve()
    patterns = [name for name in (*DESCRIPTION, *RESULTS, "train.log") if name != "eval"]
    for entry in [path, *path.parents]:
        is_named = any(fnmatch.fnmatchcase(entry.name, pattern) for pattern in patterns)
        if is_named and holds_a_run(entry.parent):
            return entry.parent
    return None
