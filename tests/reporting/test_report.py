import re
import shutil

import pytest

from tests.helpers import read_json, read_rows, write_corpus, write_rows

pytest.importorskip("matplotlib")
ATTACK = "<script>document.title='$x^$'</script>"


@pytest.fixture
def page_path(project):
    corpus = write_corpus(project.folder / "corpus")
    rows = read_rows(corpus / "validation.json")
    rows[0] |= {"text": f"ab {ATTACK} ab ab ab ab", "id": "<img src=x>"}
    write_rows(corpus / "validation.json", rows)
    project.train(f"data.data_path={corpus}", run="runs/$a^$ & <b>")
    project.train(f"data.data_path={corpus}", "criterion_type=asg", run="runs/asg")
    with (project.folder / "runs/asg/metrics.jsonl").open("a", encoding="utf-8") as file:
        file.write('{"event": "epo')  # As a running job may leave it for a moment.
    project.call("report", project.folder / "runs", "--output", project.folder / "out/report.html")
    return project.folder / "out/report.html"


@pytest.mark.slow
def test_the_report_in_a_browser(page_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page()
        errors, requests = [], []
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(page_path.as_uri())
        colours = page.eval_on_selector_all(
            "img",
            """images => images.map(image => {
                const canvas = new OffscreenCanvas(400, 300).getContext("2d");
                canvas.drawImage(image, 0, 0, 400, 300);
                const pixels = canvas.getImageData(0, 0, 400, 300).data;
                return pixels.filter((v, i) => !(i % 4) && Math.abs(v - pixels[i + 2]) > 30).length;
            })""",
        )
        assert len(colours) == 6 and min(colours) > 100  # Four curves, the timing, the transitions.
        seconds = page.eval_on_selector(
            "audio",
            "async audio => { audio.muted = true; await audio.play(); return audio.duration }",
        )
        assert seconds > 0.1
        shown = page.locator(".utterance .words:visible").first
        assert page.is_checked("#by-characters")  # Nearly every word is wrong.
        assert {len(cell) for cell in shown.locator("span").all_inner_texts()} == {1}
        page.click("label[for=by-words]")
        text = page.inner_text("body")
        assert all(literal in text for literal in (ATTACK, "<img src=x>", "$a^$ & <b>"))
        assert page.locator("script").count() == 0 and page.title().startswith("asr report")
        assert "criterion_type" in page.inner_text("#differences")
        assert "optim.epochs" not in page.inner_text("#differences")
        assert errors == []
        assert [url for url in requests if not url.startswith("data:")] == [page_path.as_uri()]


def test_a_run_without_its_corpus_or_any_record_still_has_a_report(project):
    corpus, run = write_corpus(project.folder / "corpus"), project.folder / "run"
    project.train(f"data.data_path={corpus}")
    shutil.rmtree(corpus)
    (run / "metrics.jsonl").write_text("", encoding="utf-8")
    project.call("report", run, "--output", project.folder / "report.html")
    page = (project.folder / "report.html").read_text(encoding="utf-8")
    assert "worst utterances" in page and "<audio" not in page
    assert "no run folder" in project.call("report", corpus, status=2)


def test_a_run_without_transitions_needs_no_tokens_for_its_report(project):
    project.train("optim.epochs=1")
    (project.folder / "run/text.json").write_text("{", encoding="utf-8")
    project.call("report", project.folder / "run", "--output", project.folder / "report.html")
    assert "worst utterances" in (project.folder / "report.html").read_text(encoding="utf-8")


def test_validation_and_test_each_keep_their_own_scores_and_utterances(project):
    run, path = project.folder / "run", project.folder / "report.html"
    project.train()
    project.call("evaluate", "--checkpoint_path", run, "--split", "test")
    project.call("report", run, "--output", path)
    page = path.read_text(encoding="utf-8")
    _, validation, test = page.split("<details class=")
    assert validation.startswith('"validation"') and test.startswith('"test"')
    names = [set(re.findall(r'class="name">([a-z]+)\d', part)) for part in (validation, test)]
    assert names == [{"validation"}, {"test"}]
    summary = read_json(run / "eval/test/summary.json")
    cells = re.search(r'<td class="validation">(.*)<td class="test">(.*?)</table>', page, re.DOTALL)
    assert "CER" not in cells[1] and f"CER {summary['cer']:.2f} (" in cells[2]
    wrong = re.findall(r'<span class="by-characters">(\d+)', test)
    assert sum(map(int, wrong)) == summary["character_errors"]
    assert "confusions by-characters" in test
