"""Random sequences of commands keep scores true and files safe.

The test knows by itself which recording each file is a copy of, and which weights gave each score.
"""

import hashlib
import json
import random
import re
import shutil

import pytest
import soundfile

from asr.data.batching.examples import CorpusExamples
from asr.evaluation.scoring import Scorer
from tests.helpers import (
    read_json,
    read_rows,
    save_encoder,
    with_pauses,
    write_rows,
    write_text,
)

pytest.importorskip("matplotlib")

STEPS = ["train", "label", "segment", "mix", "grow", "start_from_last", "evaluate", "report"]
STEPS += ["export", "edit", "reshuffle"]


def hash_of(state):
    return hashlib.sha256(b"".join(state[key].numpy().tobytes() for key in sorted(state))).digest()


class World:
    def __init__(self, project, learned, seed, monkeypatch):
        self.project, self.rng, self.labeller = project, random.Random(seed), learned[0]
        self.home, self.corpus = project.folder, project.folder / "corpus"
        self.supply = [
            (learned[1] / row["audio"], row["text"]) for row in read_rows(learned[1] / "train.json")
        ]
        self.rng.shuffle(self.supply)
        self.originals, self.rows, self.manifests, self.mixed = {}, [], [], []
        self.guarded = {}  # The bytes of each input and each edited file.
        self.runs, self.updates, self.trained = [], 0, set()
        self.evaluations = {}  # For each folder of the last run: its weights, and its CER.
        save_encoder(self.home / "encoder", initializer_range=0.3)
        self.spy(monkeypatch)
        for _ in range(3):
            self.grow()
        self.start_from_last()

    def spy(self, monkeypatch):
        read, score, validate = CorpusExamples._samples, Scorer.score, Scorer.validate

        def reading(examples, draw, content):
            self.trained.add(self.span_of(draw.utterance))
            return read(examples, draw, content)

        def scoring(scorer, task, updates, *rest, **keys):
            self.scored |= set(map(self.span_of, updates.examples.corpus))
            return score(scorer, task, updates, *rest, **keys)

        def validating(scorer, task):
            tallies, scores = validate(scorer, task)
            self.validations[hash_of(task.state_dict())] = f"{scores['validation']['cer']:.2f}"
            return tallies, scores

        self.scored, self.validations = set(), {}
        monkeypatch.setattr(Scorer, "validate", validating)
        monkeypatch.setattr(CorpusExamples, "_samples", reading)
        monkeypatch.setattr(Scorer, "score", scoring)

    def span_of(self, utterance):
        start = utterance.audio.offset_seconds
        return self.originals[utterance.audio.source], start, start + utterance.seconds

    def guard(self, *paths):
        self.guarded |= {path: path.read_bytes() for path in paths}

    def weights(self):
        return hash_of(self.project.weights(self.runs[-1], ".best"))

    def write_list(self):
        write_rows(self.corpus / "train.json", self.rows)
        self.guard(self.corpus / "train.json")

    def grow(self):
        """Add a talk of five utterances, and a copy of an earlier talk under other ids."""
        texts = [self.supply[-n][1] for n in range(1, 6)]
        clips = [soundfile.read(self.supply.pop()[0])[0] for _ in texts]
        self.supply[:0] = self.supply[-2:] if len(self.supply) < 8 else []
        samples, bounds = with_pauses(clips, 0)
        name = f"talk{len(self.originals)}"
        path = write_text(self.corpus / f"{name}.txt", ". ".join(texts)).with_suffix(".wav")
        soundfile.write(path, samples, 16000)
        self.originals[str(path)] = name
        self.rows += [
            {"audio": path.name, "start": start, "end": end, "text": text}
            for (start, end), text in zip(bounds.tolist(), texts)
        ]
        source = self.corpus / self.rng.choice(self.rows)["audio"]
        copy = shutil.copy(source, self.corpus / f"copy{len(self.originals)}.wav")
        shutil.copy(source.with_suffix(".txt"), copy.with_suffix(".txt"))
        self.originals[str(copy)] = self.originals[str(source)]
        self.rows += [
            row | {"audio": copy.name} for row in self.rows if row["audio"] == source.name
        ]
        self.guard(path, copy, path.with_suffix(".txt"))
        self.write_list()

    def reshuffle(self):
        """Make a test list of some listed speech, whether it has been trained on or not."""
        rows = [row for row in self.rows if self.rng.random() < 0.15]
        fresh, text = self.supply.pop()
        self.originals[str(fresh)] = fresh.name
        write_rows(self.corpus / "test.json", [*rows, {"audio": str(fresh), "text": text}])
        self.guard(self.corpus / "test.json")

    def train(self, *words):
        self.updates += 4
        mix = [{"dataset": "auto", "data_path": str(path)} for path in self.mixed]
        model = {"name": str(self.home / "encoder"), "dropout": 0}
        self.project.train(
            "--resume",
            *words,
            *[
                "model_type=pretrained",
                f"model={json.dumps(model)}",
                "optim.optimizer=adamw",
                "optim.step_size=99",
                "optim.learning_rate=0.003",
            ],
            *[f"data.data_path={self.corpus}", f"data.mix={json.dumps(mix)}", "data.num_workers=0"],
            *[f"data.holdout={self.rng.choice([0.15, 0.3])}", "optim.batch_size=8"],
            *["optim.epochs=99", f"optim.max_steps={self.updates}", "evaluation.monitor=loss"],
            run=self.runs[-1],
        )

    def start_from_last(self):
        parent = ["--init_from", self.home / self.runs[-1]] if self.runs else []
        self.runs.append(f"run{len(self.runs)}")
        self.updates, self.evaluations = 0, {}
        self.train(*parent)

    def make_manifest(self, command):
        output = self.home / f"{command}.json"
        flags = ["--checkpoint_path", self.labeller, "--output", output, "--min_score", 0]
        self.project.call(
            command, self.corpus, *flags, "--disable_cuda", status=2 * output.exists()
        )
        self.guard(output)
        self.manifests = sorted({*self.manifests, output})

    def label(self):
        self.make_manifest("label")

    def segment(self):
        self.make_manifest("segment")

    def mix(self):
        self.mixed = self.manifests
        self.train()

    def evaluate(self):
        split = "test" if (self.corpus / "test.json").exists() else "validation"
        flags = ["--checkpoint_path", self.home / self.runs[-1], "--split", split, "--disable_cuda"]
        folder = re.search(r"are in (\S+)\.", self.project.call("evaluate", *flags))[1]
        summary = read_json(self.home / folder / "summary.json")
        assert summary["trained_on"] == 0
        self.evaluations[folder] = self.weights(), f"{summary['cer']:.2f}"

    def edit(self):
        """A person corrects the manifests, the report and the results of evaluations."""
        results = (self.home / self.runs[-1]).glob("eval/*/hypothesis.trn")
        for path in [*self.manifests, *results, *self.home.glob("report.html")]:
            path.write_bytes(path.read_bytes() + b"\n")
            self.guard(path)

    def true_scores(self):
        return sorted(
            cer for weights, cer in self.evaluations.values() if weights == self.weights()
        )

    def validation_of_best(self):
        return self.validations[self.weights()]

    def report(self):
        page, run = self.home / "report.html", self.home / self.runs[-1]
        if page in self.guarded:
            self.project.call("report", run, "--output", page, status=2)
            page = self.home / "another.html"
        self.project.call("report", run, "--output", page, "--no_audio")
        table = page.read_text(encoding="utf-8").partition("</table>")[0]
        assert sorted(re.findall(r'"rate">CER ([\d.]+)', table)) == self.true_scores()
        assert re.findall(r'"number">([\d.]+\.\d\d)', table)[0] == self.validation_of_best()

    def export(self):
        run = self.home / self.runs[-1]
        self.project.call(
            "export", "--checkpoint_path", run, "--format", "transformers", "--overwrite"
        )
        card = (run / "export-transformers/README.md").read_text(encoding="utf-8")
        validation, *evaluations = re.findall(r"Best path \| ([\d.]+)", card)
        assert (validation, sorted(evaluations)) == (self.validation_of_best(), self.true_scores())

    def check(self):
        leaks = [
            (scored, trained)
            for scored in self.scored
            for trained in self.trained
            if scored[0] == trained[0]
            and min(scored[2], trained[2]) - max(scored[1], trained[1]) > 0.1
        ]
        assert leaks == []
        self.scored = set()
        assert [
            path for path, content in self.guarded.items() if path.read_bytes() != content
        ] == []


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_no_sequence_of_commands_leaks_misleads_or_destroys(project, learned, monkeypatch, seed):
    world = World(project, learned, seed, monkeypatch)
    assert world.scored and world.trained
    steps = [*STEPS, "mix", "label"]
    world.rng.shuffle(steps)
    # The ending makes sure that an evaluation is followed by other weights.
    for step in [*steps, "start_from_last", "evaluate", "train", "report", "export"]:
        world.check()
        getattr(world, step)()
    world.check()
