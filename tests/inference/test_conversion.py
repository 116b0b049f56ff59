"""`asr.convert`, and training on with a published head."""

import json
import shutil

import pytest
import soundfile
import torch

import asr
from asr.models.pretrained.hub import Architecture
from asr.text import Preprocessor
from asr.text.tokens import extend_tokens
from tests.helpers import (
    LARGE,
    assert_export_matches,
    contents,
    load_task,
    read_rows,
    save_ctc_model,
    write_corpus,
    write_text,
)

transformers = pytest.importorskip("transformers")

TOKENS = ["B", "<s>", "</s>", "<pad>", "<unk>", "|", "A", "Z"]  # The corpus has a, b and c.
FAIRSEQ_TOKENS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABC"]
SHORTENING = {"add_adapter": True, "num_adapter_layers": 2, "output_hidden_size": 12}


def convert(project, *words, status=0):
    """The library's transcripts are computed in float32, so the run's are too."""
    flags = ["--model", project.folder / "model", "--output", project.folder / "run"]
    flags += ["--override", "optim.precision=fp32"]
    return project.call("convert", *flags, *words, status=status)


@torch.no_grad()
def librarys_logits(model, path):
    is_bert = model.config.model_type == "wav2vec2-bert"
    kind = "SeamlessM4TFeatureExtractor" if is_bert else "Wav2Vec2FeatureExtractor"
    samples = soundfile.read(path, dtype="float32")[0]
    inputs = getattr(transformers, kind)()(samples, sampling_rate=16000, return_tensors="pt")
    if is_bert:  # It pads an odd number of frames.
        return model(inputs.input_features[:, : inputs.attention_mask.sum()]).logits[0]
    return model(inputs.input_values).logits[0]


def librarys_text(model, tokenizer, path):
    return " ".join(tokenizer.decode(librarys_logits(model, path).argmax(-1)).split())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Wav2Vec2", {}),
        ("Wav2Vec2", LARGE | SHORTENING),
        ("Hubert", LARGE),
        ("WavLM", {}),
        ("Wav2Vec2Bert", {}),
        ("Wav2Vec2Bert", SHORTENING | {"use_intermediate_ffn_before_adapter": True}),
    ],
)
def test_a_batch_gets_the_librarys_transcripts_without_the_source(
    project, corpus, family, settings
):
    model, tokenizer = save_ctc_model(project.folder / "model", TOKENS, family, **settings)
    assert "with 7 tokens" in convert(project)
    shutil.rmtree(project.folder / "model")
    _, rows = project.evaluate("--data", corpus / "train.json")
    wanted = [librarys_text(model, tokenizer, corpus / f"train{n}.wav") for n in range(17)]
    assert [row["hypothesis"] for row in rows] == wanted and len(set(wanted)) > 3
    assert rows[0]["reference"].isupper() or "c" in rows[0]["reference"]


@pytest.mark.slow
def test_every_command_can_use_it(project, corpus):
    model, tokenizer = save_ctc_model(project.folder / "model", TOKENS)
    convert(project, "--override", f"data.data_path={corpus}")
    run, path = project.folder / "run", corpus / "test0.wav"
    recognizer = asr.Recognizer.load(run)
    assert recognizer.transcribe(path) == librarys_text(model, tokenizer, path)
    assert asr.Recognizer.load(run, beam=True).transcribe(path).nbest
    assert [word.word for word in recognizer.align(path, "AB BA").words] == ["AB", "BA"]
    assert project.evaluate("--split", "test")[0]["utterances"] == 4
    assert "Wrote" in project.call("report", run, "--output", project.folder / "page.html")
    assert_export_matches(project, soundfile.read(path, dtype="float32")[0])


def test_an_mms_model_takes_a_languages_adapters_head_and_tokens(project, corpus):
    from safetensors.torch import save_file

    folder, theirs = project.folder / "model", ["<pad>", "<s>", "</s>", "<unk>", "|", *"ñakw"]
    model, _ = save_ctc_model(folder, TOKENS, **LARGE, adapter_attn_dim=4)
    languages = {"eng": TOKENS, "quy": theirs}
    nested = {code: {t: n for n, t in enumerate(tokens)} for code, tokens in languages.items()}
    vocabulary = write_text(folder / "vocab.json", json.dumps(nested))
    transformers.Wav2Vec2CTCTokenizer(str(vocabulary), target_lang="eng").save_pretrained(folder)
    adapter = {k: torch.randn_like(v) for k, v in model.state_dict().items() if "adapter" in k}
    head = {"lm_head.weight": torch.randn(9, 16), "lm_head.bias": torch.zeros(9)}
    save_file(adapter | head, folder / "adapter.quy.safetensors")

    assert "has deu" in convert(project, "--language", "deu", status=2)
    convert(project, "--language", "quy")
    model = transformers.Wav2Vec2ForCTC.from_pretrained(folder).eval()
    model.load_adapter("quy")
    tokenizer = transformers.Wav2Vec2CTCTokenizer.from_pretrained(folder, target_lang="quy")
    wanted = [librarys_text(model, tokenizer, corpus / f"test{n}.wav") for n in range(4)]
    _, rows = project.evaluate("--data", corpus / "test.json")
    assert [row["hypothesis"] for row in rows] == wanted and set("ñakw") & set("".join(wanted))
    assert "with 7 tokens" in convert(project, "--overwrite")


@pytest.mark.parametrize("start", ["name", "run"])
def test_fine_tuning_keeps_the_head_and_adds_the_letters_that_it_lacks(project, corpus, start):
    source, path = project.folder / "model", corpus / "test0.wav"
    model, tokenizer = save_ctc_model(source, TOKENS)
    keys = {"name": str(source), "head": "published", "frozen": False}
    settings = ["model_type=pretrained", f"model={json.dumps(keys)}"]
    if start == "run":
        convert(project, "--override", f"data.data_path={corpus}")
        shutil.rmtree(source)
        project.config, settings = project.folder / "run/config.json", []
        settings += ["--init_from", project.folder / "run", "optim.warmup_steps=0"]
    output = project.train(*settings, "optim.learning_rate=0", "optim.epochs=1", run="tuned")
    assert "gains 1 tokens: 'C'" in output and "'a' and its like count as 'A'" in output
    tuned = project.folder / "tuned"
    assert Preprocessor.load(tuned).tokens == ["B", "<s>", "</s>", "<unk>", "▁", "A", "Z", "C"]
    assert asr.Recognizer.load(tuned).transcribe(path) == librarys_text(model, tokenizer, path)
    task = load_task(tuned, best=False)
    features = task.frontend.utterance_features(soundfile.read(path, dtype="float32")[0])
    ours = task.model(features[None])[0][0][:, [0, 1, 2, 8, 3, 4, 5, 6]]
    torch.testing.assert_close(ours, librarys_logits(model, path), rtol=1e-3, atol=1e-3)

    project.train(*settings, "optim.learning_rate=0.01", "optim.epochs=3", "--restore", run="tuned")
    first, *_, last = (epoch["validation"]["loss"] for epoch in project.epochs("tuned"))
    assert last < first


@pytest.mark.parametrize(
    ("tokens", "settings", "target"),
    [
        (FAIRSEQ_TOKENS, [], "AB▁C▁"),
        (FAIRSEQ_TOKENS, ["data.append_wordsep=false"], "AB▁C"),
        (FAIRSEQ_TOKENS[::-1], [], "AB▁C"),
        (FAIRSEQ_TOKENS[::-1], ["data.append_wordsep=true"], "AB▁C▁"),
    ],
)
def test_targets_end_as_those_that_the_head_learned(project, corpus, tokens, settings, target):
    save_ctc_model(project.folder / "model", tokens)
    convert(project, "--override", f"data.data_path={corpus}", *settings)
    project.config = project.folder / "run/config.json"
    project.train("--init_from", project.folder / "run", "optim.max_steps=1", run="tuned")
    for run in "run", "tuned":
        preprocessor = Preprocessor.load(project.folder / run)
        assert preprocessor.spell("ab c") == list(target)
        assert preprocessor.reference("ab c") == "AB C" and preprocessor.spell("") == []


def test_a_cache_holds_the_states_that_its_own_head_reads(project):
    save_ctc_model(project.folder / "model", TOKENS, "Hubert", layer_norm_eps=1.0)
    settings = ["model_type=pretrained", f'model={{"name":"{project.folder / "model"}"}}']
    project.train(*settings, "data.cache_features=true", "optim.epochs=1", run="new head")
    project.train(*settings, "model.head=published", "data.cache_features=true")
    project.train(*settings, "model.head=published", run="direct")
    project.assert_same_weights("run", "direct", 1e-4)


@pytest.mark.parametrize(
    ("published", "units", "tokens", "aliases"),
    [
        ("AB", "añß1", "AB1Ñß", {"a": "A", "b": "B", "ñ": "Ñ"}),
        ("ab", "A", "ab", {"A": "a", "B": "b"}),
        ("aA", "bB", "aABb", {}),
        ("中", "aA", "中Aa", {}),
    ],
)
def test_only_a_head_of_one_case_takes_the_other_for_its_own(published, units, tokens, aliases):
    table = extend_tokens(list(published), set(units), None)
    assert (table.tokens, table.aliases) == (list(tokens), aliases)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("criterion_type=asg", "trained with CTC"),
        ("data.num_pieces=8", "letter by letter"),
        ("data.tokens={folder}/mine.txt", "must start with"),
        ("model.layer=1", "remove model.layer"),
    ],
)
def test_what_a_published_head_cannot_do_is_explained(project, setting, message):
    save_ctc_model(project.folder / "model", TOKENS)
    write_text(project.folder / "mine.txt", "a\nb\nc\n|\n")
    keys = json.dumps({"name": str(project.folder / "model"), "head": "published"})
    settings = ["model_type=pretrained", f"model={keys}", setting.format(folder=project.folder)]
    assert message in project.train(*settings, status=2)


def test_it_replaces_nothing_unasked_and_never_a_run_in_training_or_its_source(project):
    source = project.folder / "model"
    save_ctc_model(source, TOKENS)
    project.train("optim.epochs=1")
    before = contents(project.folder)
    assert "a run that was trained" in convert(project, "--overwrite", status=2)
    project.call("convert", "--model", source, "--output", source, "--overwrite", status=2)
    assert contents(project.folder) == before
    shutil.rmtree(project.folder / "run/checkpoints")
    assert "a run that was trained" in convert(project, "--overwrite", status=2)
    (project.folder / "run/metrics.jsonl").unlink()
    assert "--overwrite" in convert(project, status=2)
    (source / "vocab.json").unlink()
    assert "vocab.json" in convert(project, "--overwrite", status=2)


@pytest.mark.parametrize(
    ("file", "key", "value", "named"),
    [("config.json", "vocab_size", "8", "'vocab_size'"), ("vocab.json", "A", "6", "vocab.json")],
)
def test_a_number_saved_as_text_in_a_models_file_is_refused(project, file, key, value, named):
    save_ctc_model(project.folder / "model", TOKENS)
    path = project.folder / "model" / file
    write_text(path, json.dumps(json.loads(path.read_bytes()) | {key: value}))
    assert named in convert(project, status=2)
    assert not (project.folder / "run").exists()


@pytest.mark.slow
def test_wav2vec2_base_gives_the_librarys_transcripts_of_real_speech(project, shared):
    name, run = "facebook/wav2vec2-base-960h", project.folder / "run"
    try:
        Architecture.fetch(name, with_head=True)
    except asr.InputError as error:
        pytest.skip(f"the model hub cannot be reached: {error}")
    project.call("convert", "--model", name, "--output", run)
    rows = sorted(read_rows(shared / "librispeech/test.json"), key=lambda row: row["duration"])
    paths = [shared / "librispeech" / row["audio"] for row in rows[100:104]]
    model = transformers.Wav2Vec2ForCTC.from_pretrained(name)
    tokenizer = transformers.Wav2Vec2CTCTokenizer.from_pretrained(name)
    wanted = [librarys_text(model, tokenizer, path) for path in paths]
    assert list(asr.Recognizer.load(run).transcribe_many(paths)) == wanted and all(wanted)


@pytest.mark.parametrize("beyond", [[], ["<s>", "</s>"]])
def test_an_mms_languages_tokens_are_its_own_and_its_head_has_its_weights_size(project, beyond):
    from safetensors.torch import save_file

    folder, theirs = project.folder / "model", ["|", *"ñakw", "<unk>", "<pad>"]
    english = ["<pad>", "<unk>", "|", *"etao"]  # Its saved tokenizer adds <s> and </s> as 7 and 8.
    model, _ = save_ctc_model(folder, english, **LARGE, adapter_attn_dim=4)
    languages = {"eng": english, "quy": theirs}
    nested = {code: {t: n for n, t in enumerate(tokens)} for code, tokens in languages.items()}
    vocabulary = write_text(folder / "vocab.json", json.dumps(nested))
    transformers.Wav2Vec2CTCTokenizer(str(vocabulary), target_lang="eng").save_pretrained(folder)
    adapter = {k: v for k, v in model.state_dict().items() if "adapter" in k}
    bias = torch.arange(7.0 + len(beyond))
    head = {"lm_head.weight": torch.randn(len(bias), 16), "lm_head.bias": bias}
    save_file(adapter | head, folder / "adapter.quy.safetensors")
    convert(project, "--language", "quy")
    assert Preprocessor.load(project.folder / "run").tokens == ["▁", *"ñakw", "<unk>", *beyond]
    assert project.weights()["model.linear.bias"].tolist() == [*range(6), *bias[7:].tolist(), 6]


def test_a_head_of_phones_writes_them_apart_and_learns_more(project):
    folder, phones = (
        project.folder / "model",
        ["<pad>", "<s>", "</s>", "<unk>", "ab", "tʃ", "ba", "a"],
    )
    model, _ = save_ctc_model(folder, phones)
    for name in ("tokenizer_config.json", "added_tokens.json"):
        (folder / name).unlink(missing_ok=True)
    kind = transformers.Wav2Vec2PhonemeCTCTokenizer
    settings = {"tokenizer_class": kind.__name__, "do_phonemize": False}
    write_text(folder / "tokenizer_config.json", json.dumps(settings))
    corpus = write_corpus(project.folder / "corpus", words=["ab", "ba", "a", "cab"])
    convert(project, f"data.data_path={corpus}")
    with torch.no_grad():
        paths = [librarys_logits(model, corpus / f"test{n}.wav").argmax(-1) for n in range(4)]
    wanted = [" ".join(phones[n] for n in path.unique_consecutive() if n) for path in paths]
    rows = project.evaluate("--split", "test")[1]
    assert [row["hypothesis"] for row in rows] == wanted and " " in "".join(wanted)
    assert [row["reference"] for row in rows] == [
        r["text"] for r in read_rows(corpus / "test.json")
    ]

    project.config = project.folder / "run/config.json"
    project.train("--init_from", project.folder / "run", run="tuned")
    tuned = Preprocessor.load(project.folder / "tuned")
    assert tuned.spell("tʃ cab ab") == ["▁tʃ", "▁cab", "▁ab"] and tuned.num_tokens == 8
