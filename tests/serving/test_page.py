"""The page in Chromium, whose microphone plays a recording."""

import base64
import shutil

import pytest

import asr
from tests.helpers import contents, read_json, read_rows, write_rows

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
expect.set_options(timeout=60_000)
pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"> &amp; <b>'
DROPPED_FILE = """content => {
    const transfer = new DataTransfer();
    const bytes = Uint8Array.from(atob(content), letter => letter.charCodeAt(0));
    transfer.items.add(new File([bytes], "talk.wav"));
    return transfer;
}"""


@pytest.fixture(scope="module")
def browser(talk):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    flags = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    flags.append(f"--use-file-for-fake-audio-capture={talk[0]}%noloop")
    with sync_api.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser):
    """A page on a phone's width, which must raise no error, and ask only its own server."""
    page, errors, hosts = browser.new_page(viewport={"width": 360, "height": 700}), [], set()
    page.on("pageerror", errors.append)
    page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line))
    page.on("request", lambda request: hosts.add(request.url.split("/")[2].partition(":")[0]))
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.close()
    assert (errors, hosts) == ([], {"127.0.0.1"})


def words_of(page, selector=".word"):
    return page.locator(f"#paragraphs {selector}").all_inner_texts()


def downloaded(page, label):
    with page.expect_download() as download:
        page.get_by_role("button", name=label).first.click()
    return download.value.suggested_filename, download.value.path().read_text(encoding="utf-8")


def test_words_appear_while_someone_speaks(serving, learned, talk, page):
    with serving("--checkpoint_path", learned[0], "--api_key", "sesame") as server:
        page.goto(server.url)
        for key in ("wröng", "sesame"):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_role("alert")).to_have_count(int(key != "sesame"))
        page.get_by_role("button", name="Speak").click()
        expect(page.locator("#paragraphs .pending").first).to_be_visible()
        wanted = " ".join(talk[1][:3]).split()
        assert len(words_of(page)) < len(wanted)
        expect(page.locator("#paragraphs .word:not(.pending)").nth(len(wanted) - 1)).to_be_visible()
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#status")).to_contain_text("Your recording, 0:")
        assert words_of(page)[: len(wanted)] == wanted and not words_of(page, ".pending")
        assert downloaded(page, "Text") == ("recording.txt", " ".join(words_of(page)) + "\n")

    word = page.locator("#paragraphs .word").nth(2)
    word.click()
    end = float(word.get_attribute("data-end"))
    page.wait_for_function("() => player.paused && player.played.length")
    start, stop = page.evaluate("[player.played.start(0), player.played.end(0)]")
    assert 0 < float(word.get_attribute("data-start")) - start < 0.3 and stop > end


def test_a_file_is_shown_for_two_runs_with_their_differences(project, serving, learned, talk, page):
    other = shutil.copytree(learned[0], project.folder / "other")
    for path in (other / "tokens.txt", other / "text.json"):  # It writes markup for each c.
        content = path.read_text(encoding="utf-8").replace('"c"', '"<b>x"')
        path.write_text(content.replace("\nc\n", "\n<b>x\n"), encoding="utf-8")
    first, second = (asr.Recognizer.load(run).transcribe(talk[0]) for run in (learned[0], other))
    assert "<b>" in second
    with serving("--checkpoint_path", learned[0], other) as server:
        page.goto(server.url)
        expect(page.locator("#status")).to_contain_text("drop a recording")
        page.set_input_files("#file", {"name": MARKUP, "mimeType": "audio/wav", "buffer": b"none"})
        expect(page.get_by_role("alert")).to_contain_text(f"{MARKUP[:10]}")
        dropped = page.evaluate_handle(
            DROPPED_FILE, base64.b64encode(talk[0].read_bytes()).decode()
        )
        page.dispatch_event("h1", "drop", {"dataTransfer": dropped})
        expect(page.locator("#status")).to_contain_text("talk.wav, 0:")
        for name, transcript, mark in [("run", first, "c"), ("other", second, "<b>")]:
            assert words_of(page, f"[data-model={name}] .word") == transcript.split()
            assert words_of(page, f"[data-model={name}] .differs") == [
                word for word in transcript.split() if mark in word
            ]
            assert words_of(page, f"[data-model={name}] .doubtful") == [
                word.word for word in transcript.words if word.confidence < 0.7
            ]
        assert page.locator("main img, main b").count() == 0
        subtitles = project.call(
            "transcribe", "--checkpoint_path", learned[0], talk[0], "--format", "srt"
        )
        assert downloaded(page, "SRT") == ("talk.run.srt", subtitles)


def test_a_review_survives_a_reload_and_a_kill_and_the_next_training_uses_it(
    project, started, serving, learned, page
):
    corpus = project.own_corpus()
    rows = read_rows(corpus / "train.json")
    labels = [row | {"labelled_by": "model", "score": 0.9} for row in rows]
    for score, position in enumerate([5, 3, 8, 1]):
        labels[position] |= {"score": score / 10}
    labels[3]["text"], labels[1]["text"] = MARKUP, "BB"
    write_rows(corpus / "train.json", labels)
    before, flags = (
        contents(corpus),
        ["--checkpoint_path", learned[0], "--review", corpus / "train.json"],
    )
    text, counts, press = (
        page.get_by_label("Transcript"),
        page.locator("#review-counts"),
        page.keyboard.press,
    )

    def arrives_at(number):
        expect(page.locator("#item-number")).to_have_text(f"{number} of 17")

    with started(*flags) as process:
        page.goto(process.url)
        expect(page.locator("#review-trust")).to_contain_text("the model itself gets 0.0% of words")
        page.wait_for_function("() => clip.readyState > 1")
        press("Space")
        page.wait_for_function("() => clip.played.length")
        press("Enter")
        arrives_at(2)
        expect(text).to_have_value(MARKUP)
        assert page.locator("main img, main b").count() == 0
        press("d")
        arrives_at(3)
        press("d")
        arrives_at(4)
        press("u")
        arrives_at(3)
        page.reload()
        arrives_at(3)
        expect(counts).to_have_text("1 accepted · 0 edited · 1 dropped · 15 left")
        press("e")
        text.fill("dad")
        process.kill()
        process.wait()
        press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("This decision is not saved")
    with serving(*flags, "--port", process.url.rpartition(":")[2]):
        page.reload()
        expect(text).to_have_value("dad")
        press("Enter")
        arrives_at(4)
        expect(page.locator("#review-note")).to_contain_text("It has d,")
        expect(page.locator("#reading-words .differs")).to_have_text(rows[1]["text"].split())
        press("m")
        expect(text).to_have_value(rows[1]["text"].upper())
        press("Enter")
        expect(counts).to_have_text("1 accepted · 2 edited · 1 dropped · 13 left")

    setting = page.locator("#review-setting").inner_text()
    output = project.train(setting, "optim.epochs=1", "data.text.fold_case=true")
    assert "accepts 1 texts, edits 2 and drops 1 utterances" in output
    assert set(asr.Recognizer.load(project.folder / "run")._tokenizer.tokens) == set("▁abcd")
    assert (
        read_json(project.folder / "run/provenance.json")["starts"][0]["data"]["train"][
            "utterances"
        ]
        == 16
    )
    assert before.items() <= contents(corpus).items()
