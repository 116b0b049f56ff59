"""A tiny corpus, and a way to run the commands on it."""

import contextlib
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from asr import train
from asr.decoding.hypothesis import Frames, Passage
from asr.models.layers import Dropout, DropoutKeys
from asr.runs.run import Run
from asr.support import cli

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
EXAMPLES = ROOT / "examples/plugins.py"
BACKENDS = [
    "numba",
    "reference",
    pytest.param("triton", marks=pytest.mark.slow),
    pytest.param("gpu", marks=pytest.mark.gpu),
]
WORDS = ("ab", "ba", "cab", "abba")
RNN = ["model_type=rnn", 'model={"cell_type":"GRU","hidden_size":4,"num_layers":1}']
CONFORMER = [
    "model_type=conformer",
    'model={"width":16,"num_layers":2,"num_heads":2,"kernel_size":3,"subsampling":2,'
    '"subsampling_channels":4,"intermediate_layers":[1]}',
]
IN_CHUNKS = [
    *CONFORMER,
    "model.streaming=true",
    "model.full_context_share=0",
    "model.chunk_seconds=[0.1,0.2]",
]


def write_corpus(folder, sizes=(17, 5, 4), in_folders=False, gap=0, words=WORDS, seed=0):
    """`gap` is the samples of quiet on each side of a tone."""
    rng = np.random.default_rng(seed)
    folder.mkdir(exist_ok=True)
    for split, size in zip(["train", "validation", "test"], sizes):
        rows = []
        for number in range(size):
            text = " ".join(rng.choice(words, rng.integers(1, 4)))
            tones = [
                np.sin(np.arange(rng.integers(1200, 2000)) * (0.2 + 0.5 * " abc".index(letter)))
                for letter in text
            ]
            samples = 0.3 * np.concatenate([np.pad(tone, gap) for tone in tones])
            name = f"{split}/{split}{number}.wav" if in_folders else f"{split}{number}.wav"
            (folder / name).parent.mkdir(exist_ok=True)
            soundfile.write(folder / name, samples + rng.normal(0, 0.01, len(samples)), 16000)
            rows.append({"audio": name, "text": text})
        write_rows(folder / f"{split}.json", rows)
    return folder


_TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
_TINY_WHISPER = {
    **{"d_model": 16, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 24},
    **{"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 4, "vocab_size": 4},
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0),
    **{"begin_suppress_tokens": None, "init_std": 0.2},
}
_TINY_CONVOLUTIONS = {
    **{"conv_dim": [8] * 3, "conv_kernel": [20, 8, 8], "conv_stride": [10, 4, 8]},
    **{"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2},
}
LARGE = {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}


def save_encoder(folder, family="Wav2Vec2", kind="Model", **settings):
    library = pytest.importorskip("transformers")
    sizes = {"Whisper": _TINY_WHISPER, "Wav2Vec2Bert": _TINY}.get(
        family, _TINY | _TINY_CONVOLUTIONS
    )
    config = getattr(library, f"{family}Config")(**sizes | settings)
    torch.manual_seed(0)
    model = getattr(library, f"{family}{kind}")(config)
    model.save_pretrained(folder)
    return model


def save_ctc_model(folder, tokens, family="Wav2Vec2", **settings):
    """A tiny CTC model and its tokenizer, as they are published. Its blank is `<pad>`."""
    sizes = {"vocab_size": len(tokens), "pad_token_id": tokens.index("<pad>")}
    model = save_encoder(folder, family, "ForCTC", **{"initializer_range": 0.3} | sizes | settings)
    vocabulary = json.dumps({token: number for number, token in enumerate(tokens)})
    library = pytest.importorskip("transformers")
    tokenizer = library.Wav2Vec2CTCTokenizer(str(write_text(folder / "vocab.json", vocabulary)))
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


def write_rows(path, rows):
    path.write_text(
        "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8"
    )


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def texts_and_samples(corpus):
    rows = read_rows(corpus / "test.json")
    return [r["text"] for r in rows], [
        soundfile.read(corpus / r["audio"], dtype="float32")[0] for r in rows
    ]


def with_pauses(clips, noise):
    """One recording, and the seconds at which each clip starts and ends in it."""
    rng = np.random.default_rng(0)
    parts = [part for clip in clips for part in (rng.normal(0, noise, 24000), clip)]
    return np.concatenate(parts), np.cumsum([len(part) for part in parts]).reshape(-1, 2) / 16000


def contents(folder):
    """Each file below a folder, with its bytes."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != ".lock"]
    return {path.relative_to(folder): path.read_bytes() for path in files}


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def read_json(path):
    return json.loads(path.read_bytes())


def code_blocks(page, language="python"):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return [part.partition("```")[0] for part in text.split(f"```{language}\n")[1:]]


def tiny_config(corpus):
    return {
        "data": {"dataset": "manifest", "data_path": str(corpus), "num_features": 16},
        "model_type": "tds",
        "model": {
            "tds_groups": [{"channels": 2, "num_blocks": 1}],
            "kernel_size": 3,
            "dropout": 0.1,
        },
        "optim": {
            "batch_size": 4,
            "epochs": 2,
            "learning_rate": 0.02,
            "momentum": 0.5,
            "step_size": 1,
            "max_grad_norm": 5,
        },
    }


def learn(home, *overrides, utterances=48, **corpus):
    config = tiny_config(write_corpus(home / "gone", (utterances, 6, 12), **corpus))
    config["data"]["augment"] = {"frequency_masks": 0, "time_masks": 0}
    config["decode"] = {"lexicon": True, "lm_order": 2}
    (home / "config.json").write_text(json.dumps(config), encoding="utf-8")
    settings = [*CONFORMER, "model.dropout=0", "optim.optimizer=adamw", "optim.learning_rate=0.01"]
    settings += ["optim.epochs=25", "optim.schedule=cosine", "evaluation.monitor=loss"]
    flags = ["--config", str(home / "config.json"), "--checkpoint_path", str(home / "first")]
    assert train.main([*flags, "--disable_cuda", "--override", *settings, *overrides]) == 0
    return (home / "first").rename(home / "run"), (home / "gone").rename(home / "corpus")


class Project:
    def __init__(self, folder, corpus, capfd):
        self.folder, self.capfd = folder, capfd
        self.config = folder / "tiny.json"
        self.config.write_text(json.dumps(tiny_config(corpus)), encoding="utf-8")

    def call(self, command, *words, status=0):
        """Run a command from this process, and return what it printed."""
        self.capfd.readouterr()
        main = importlib.import_module(f"asr.{command}").main
        with pytest.raises(SystemExit) as exit_:
            cli.run(lambda: main([str(word) for word in words]))
        output = "".join(self.capfd.readouterr())
        assert exit_.value.code == status, output
        assert status != 2 or "Traceback" not in output
        return output

    def flags(self, *words, run="run", ranks=1):
        """Words with an equals sign are overrides."""
        overrides = [word for word in map(str, words) if "=" in word]
        return [
            *["--config", str(self.config), "--checkpoint_path", str(self.folder / run)],
            *["--disable_cuda", *(["--world_size", str(ranks)] if ranks else [])],
            *[word for word in map(str, words) if "=" not in word],
            *(["--override", *overrides] if overrides else []),
        ]

    def train(self, *words, status=0, **where):
        return self.call("train", *self.flags(*words, **where), status=status)

    def convert(self, save, *flags, **settings):
        """Convert the tiny model that `save` writes to the run `base`, and take up its config."""
        published = save(self.folder / "source", **settings)
        folders = ["--model", self.folder / "source", "--output", self.folder / "base"]
        self.call("convert", *folders, *flags)
        self.config = self.folder / "base/config.json"
        return published

    def tuning_flags(self, corpus, *settings, parent="base"):
        quick = ["optim.warmup_steps=0", "optim.batch_seconds=4", "optim.precision=fp32"]
        return ["--init_from", self.folder / parent, f"data.data_path={corpus}", *quick, *settings]

    def fine_tune(self, corpus, *settings, parent="base", **where):
        return self.train(*self.tuning_flags(corpus, *settings, parent=parent), **where)

    @contextlib.contextmanager
    def started(self, *words, prefix=(sys.executable,), env=None, name="output", **where):
        """A training job in a session of its own, which is killed whole at the end."""
        output = self.folder / f"{name}.txt"
        with output.open("w", encoding="utf-8") as file:
            process = subprocess.Popen(
                [*prefix, "-m", "asr.train", *self.flags(*words, **where)],
                stdout=file,
                stderr=file,
                cwd=ROOT,
                env=os.environ | (env or {}),
                start_new_session=True,
            )
        process.output = lambda: output.read_text(encoding="utf-8")
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def weights(self, run="run", ending=""):
        files = [("model", path) for path in (self.folder / run).glob("encoder.checkpoint")]
        names = {part: f"{part}.checkpoint{ending}" for part in ("model", "head", "criterion")}
        files += [(part, self.folder / run / name) for part, name in names.items()]
        files = [(part, path) for part, path in files if part != "head" or path.exists()]
        return {f"{part}.{k}": v for part, path in files for k, v in torch.load(path).items()}

    def assert_same_weights(self, run, other, tolerance=0):
        torch.testing.assert_close(self.weights(run), self.weights(other), rtol=0, atol=tolerance)

    def epochs(self, run="run"):
        return [r for r in read_rows(self.folder / run / "metrics.jsonl") if r["event"] == "epoch"]

    def checkpoints(self, run="run"):
        return sorted((self.folder / run / "checkpoints").glob("epoch-*"))

    def rewind(self, run, copy, step):
        """Copy a run as it would be if it had been killed before its save after this step."""
        shutil.copytree(self.folder / run, self.folder / copy, symlinks=True)
        for path in self.checkpoints(copy):
            if int(path.name.split("-")[3]) > step:
                shutil.rmtree(path)

    def own_corpus(self, sizes=(17, 5, 4), in_folders=False):
        """A corpus that the test may change, which the config then names."""
        corpus = write_corpus(self.folder / "corpus", sizes, in_folders)
        write_text(self.config, json.dumps(tiny_config(corpus)))
        return corpus

    def evaluate(self, *words, run="run"):
        """The summary and the rows of an evaluation."""
        output = self.folder / "scored"
        flags = ["--checkpoint_path", self.folder / run, "--output", output, "--disable_cuda"]
        self.call("evaluate", *flags, *words)
        return read_json(output / "summary.json"), read_rows(output / "hypotheses.jsonl")

    def callback(self, event, body):
        """The override for a callback that runs `body` at this event."""
        source = _CALLBACK.format(event=event, body=body)
        path = write_text(self.folder / f"callback{zlib.crc32(source.encode())}.py", source)
        return f'callbacks=["{path}:Mine"]'

    def module(self, body):
        """A user's dataset module that runs `body` before it returns an item, and its override."""
        path = self.folder / "mine.py"
        path.write_text(
            _MODULE.format(body=body, datasets=str(ROOT / "datasets")), encoding="utf-8"
        )
        return f"data.dataset={path}"


_CALLBACK = """
from pathlib import Path
import asr

HERE = Path(__file__).parent


class Mine(asr.Callback):
    def {event}(self, trainer, *_):
        {body}
"""

_MODULE = """
import os, signal, time
from pathlib import Path
import torch
from asr.support.imports import import_file

manifest = import_file(Path({datasets!r}) / "manifest.py", expose_siblings=False)
Preprocessor = manifest.Preprocessor
HERE = Path(__file__).parent


class Dataset(manifest.Dataset):
    calls = 0

    def __getitem__(self, index):
        features, target = super().__getitem__(index)
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        self.calls += 1
        if self.augment:
            {body}
        return features, target
"""


@torch.no_grad()
def assert_export_matches(project, samples):
    """Export the run, and hold onnxruntime's scores of padded audio to PyTorch's."""
    runtime, run = pytest.importorskip("onnxruntime"), project.folder / "run"
    assert "within" in project.call("export", "--checkpoint_path", run)
    inputs = {"audio": np.pad(samples, (0, 999))[None], "lengths": np.array([len(samples)])}
    (scores,), (count,) = runtime.InferenceSession(run / "export/model.onnx").run(None, inputs)
    task = load_task(run)
    features = task.frontend.utterance_features(samples)[None]
    emissions, lengths = task.model(features, torch.tensor(features.shape[2:]))
    expected = task.criterion.path_scores(emissions, lengths).frames[0]
    np.testing.assert_allclose(scores[:count], expected, atol=1e-3)


def load_task(folder, best=True):
    run = Run.open(folder, trust_code=True)
    return run.task(*run.weights(best))


def passage_of(labels, path, on_path, first_frame=0, frame_seconds=0.02, scores=None):
    hypothesis = replace(labels.hypothesis(path, on_path), frames=scores and Frames(path, scores))
    return Passage(hypothesis, first_frame, len(path), frame_seconds, np.inf)


def with_dropout_keys(module, keys):
    """Give a module's dropout these keys for one pass, as a task would."""
    source = DropoutKeys(torch.as_tensor(keys))
    for layer in module.modules():
        if isinstance(layer, Dropout):
            layer.source = source
    return module


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


PIECES = ["▁", "a", "b", "c", "A", "B", ".", "1", "ab", "▁ab", "▁b", "▁ba", "▁A"]
_TINY_CONFORMER = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}


def skip_without_class(name):
    if not hasattr(pytest.importorskip("transformers"), name):
        pytest.skip(f"this version of transformers lacks {name}")


def save_published(folder, family, **settings):
    """A tiny Parakeet (`CTC`, `RNNT` or `TDT`) or `Granite`, with its pieces and its features."""
    library, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    is_granite, sizes = family == "Granite", _TINY_CONFORMER | {"initializer_range": 0.3}
    prefix, head = ("GraniteSpeech5", "CTC") if is_granite else ("Parakeet", family)
    skip_without_class("GraniteSpeech5ForCTC")
    in_bytes = [f"<0x{byte:02X}>" for byte in "ň".encode()]
    names = ["<unk>", "<|nospeech|>", *PIECES, *(in_bytes if is_granite else ["<blank>"])]
    merges = [("a", "b"), ("▁", "ab"), ("▁", "b"), ("▁b", "a"), ("▁", "A")]
    numbers = {name: number for number, name in enumerate(names)}
    pieces = tokenizers.Tokenizer(
        tokenizers.models.BPE(numbers, merges, unk_token="<unk>", byte_fallback=True)
    )
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    steps = tokenizers.decoders.ByteFallback(), tokenizers.decoders.Metaspace()
    pieces.decoder = tokenizers.decoders.Sequence(list(steps))
    pieces.add_special_tokens(names[:2])
    pieces.add_tokens(["1"])
    blank = names[0 if is_granite else -1]
    tokenizer = library.ParakeetTokenizer(tokenizer_object=pieces, pad_token=blank)
    keys = {"vocab_size": len(names), "pad_token_id": numbers[blank]}
    if is_granite:
        pytest.importorskip("torchaudio")
        sizes |= {"num_hidden_layers": 6, "context_size": 8, "max_position_embeddings": 12}
        sizes |= {"num_mel_bins": 16, "vocab_size": len(names)}
        features = library.GraniteSpeech5FeatureExtractor(16)
        processor = library.GraniteSpeech5Processor(features, tokenizer)
    else:
        sizes |= {"num_hidden_layers": 2, "subsampling_conv_channels": 4, "num_mel_bins": 16}
        try:
            features = library.ParakeetFeatureExtractor(16)
        except ImportError:
            pytest.skip("this version of transformers needs librosa for Parakeet's features")
        processor = library.ParakeetProcessor(features, tokenizer, blank, family.lower())
    if head != "CTC":
        keys |= {"decoder_hidden_size": 12, "blank_token_id": numbers[blank]}
    torch.manual_seed(0)
    config = getattr(library, f"{prefix}{head}Config")(encoder_config=sizes | settings, **keys)
    model = getattr(library, f"{prefix}For{head}")(config).eval()
    for name, tensor in model.state_dict().items():
        if "running" in name:
            tensor.uniform_(0.5, 1.5)
        elif name.startswith(("joint.", "decoder.")):
            tensor.normal_(0, 0.5)
    if head != "CTC":
        model.joint.head.bias.data[numbers[blank]] += 0.5
        model.generation_config.decoder_start_token_id = numbers[blank]
        outputs = model.joint.head.out_features
        model.generation_config.suppress_tokens = list(range(len(names), outputs)) or None
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def save_whisper(folder, is_multilingual=True):
    """A tiny Whisper with windows of 4 s and 64 tokens, as it is published, and its processor."""
    library = pytest.importorskip("transformers")
    alphabet = sorted(pytest.importorskip("tokenizers").pre_tokenizers.ByteLevel.alphabet())
    merges = [("a", "b"), ("Ġ", "ab"), ("b", "a"), ("Ġ", "A")]
    controls = "endoftext startoftranscript en cs es translate transcribe startoflm startofprev"
    controls = [f"<|{name}|>" for name in [*controls.split(), "nospeech", "notimestamps"]]
    vocabulary = {name: n for n, name in enumerate([*alphabet, *map("".join, merges), controls[0]])}
    tokenizer = library.WhisperTokenizer(vocabulary, merges, extra_special_tokens=controls[1:])
    number, end = tokenizer.convert_tokens_to_ids, len(vocabulary) - 1
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], end)
    ids["decoder_start_token_id"] = end + 1
    sizes = {"max_source_positions": 200, "max_target_positions": 64, "decoder_layers": 2}
    sizes["vocab_size"] = (
        len(tokenizer) + 201
    )  # The tokeniser lacks the timestamps, as old ones do.
    model = save_encoder(folder, "Whisper", "ForConditionalGeneration", **sizes, **ids)
    languages = {name: number(name) for name in controls[2:5]}
    tasks = {name: number(f"<|{name}|>") for name in ("transcribe", "translate")}
    model.generation_config = library.GenerationConfig(
        **ids,
        **({"lang_to_id": languages, "task_to_id": tasks} if is_multilingual else {}),
        is_multilingual=is_multilingual,
        no_timestamps_token_id=number("<|notimestamps|>"),
        suppress_tokens=[number(":"), number("#"), *range(end + 1, sizes["vocab_size"])],
        begin_suppress_tokens=[number("Ġ"), end],
        alignment_heads=[[1, 0], [1, 1]],
        max_length=64,
    )
    model.save_pretrained(folder)
    extractor = library.WhisperFeatureExtractor(chunk_length=4)
    for part in (extractor, tokenizer):
        part.save_pretrained(folder)
    return model.eval(), library.WhisperProcessor(extractor, tokenizer)
