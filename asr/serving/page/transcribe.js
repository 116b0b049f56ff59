// The view in which someone speaks or drops a file, and reads what one or two runs make of it.

import { openStream, request, transcribe } from "./api.js";
import { $, clock, count, element, setAudio, showProblem } from "./dom.js";
import { openMicrophone } from "./microphone.js";
import { showParagraphs } from "./paragraphs.js";
import { playWordsOf, textOf } from "./words.js";

const INVITATION = "Speak, or drop a recording anywhere on this page.";

let settings;
let take; // The present recording: its `name`, `stem` and `duration`, and the `words` of each model.
let stop = null; // Ends the work that is under way, if there is any.

export function startTranscribing(serverSettings) {
  settings = serverSettings;
  $("status").textContent = INVITATION;
  $("speak").onclick = () => (stop ? stop() : work("speaking", speak));
  $("cancel").onclick = () => stop();
  $("choose").onclick = () => $("file").click();
  $("file").onchange = () => {
    openFile($("file").files[0]);
    $("file").value = "";
  };
  $("player").onerror = () => setPlayable(null);
  playWordsOf($("paragraphs"), $("player"));
  $("columns").append(element("span"), ...settings.models.map(columnHead));
  $("legend-differs").hidden = settings.models.length < 2;

  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.add("dragging");
  });
  addEventListener("dragleave", () => document.body.classList.remove("dragging"));
  addEventListener("drop", (event) => {
    document.body.classList.remove("dragging");
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    location.hash = "transcribe";
    openFile(event.dataTransfer.files[0]);
  });
}

function openFile(file) {
  if (!file) return;
  if (stop) showProblem("Stop the present recording first.");
  else if (file.size > settings.max_upload_mb * 2 ** 20) {
    showProblem(`${file.name} is larger than this server's limit of ${settings.max_upload_mb} MB. Compress it, or split it.`);
  } else work("reading", (stopped) => readFile(file, stopped));
}

// Run `job`, which gets a promise that the user's stop settles, and show that it is under way.
async function work(state, job) {
  const stopped = new Promise((resolve) => (stop = resolve));
  const before = take;
  showProblem(null);
  showState(state);
  $("player").pause();
  $("result").hidden = true;
  try {
    await job(stopped);
  } catch (error) {
    if (error.name !== "AbortError") showProblem(error.message);
    if (take !== before) take.isPartial = true;
  }
  stop = null;
  showState("idle");
  if (take) render(Infinity);
}

function showState(state) {
  $("speak").textContent = state === "speaking" ? "Stop" : "Speak";
  $("transcribe-view").className = state;
  $("speak").disabled = state === "finishing";
  $("choose").disabled = state !== "idle";
  $("cancel").hidden = $("progress").hidden = state !== "reading";
  $("level").hidden = $("legend-pending").hidden = state !== "speaking";
  for (const button of $("columns").querySelectorAll("button")) button.disabled = state !== "idle";
  if (state === "idle") $("status").textContent = summary();
}

function summary() {
  const hasWords = take?.words.some((words) => words.length);
  if (!take || (take.isPartial && !hasWords)) return INVITATION;
  if (take.isPartial) return `${take.name}, as far as it was transcribed`;
  return hasWords ? `${take.name}, ${clock(take.duration)}` : `${take.name} has no speech that the model can hear.`;
}

// The earlier recording is kept until the server has taken the new one, and else is shown again.
function begin(name, stem, blob) {
  take = { name, stem, duration: 0, words: settings.models.map(() => []) };
  setPlayable(blob);
  render(0);
}

function setPlayable(blob) {
  setAudio($("player"), blob);
  $("paragraphs").classList.toggle("playable", Boolean(blob));
  $("legend-click").hidden = !blob;
}

function render(settled) {
  const numDiffering = showParagraphs($("paragraphs"), take.words, settings.models, settled);
  const numWords = Math.max(...take.words.map((words) => words.length));
  $("differences").textContent = settled < Infinity ? "" : `: ${count(numDiffering)} of ${count(numWords)}`;
  $("result").hidden = !numWords;
}

async function readFile(file, stopped) {
  const before = take;
  $("status").textContent = `Transcribing ${file.name}…`;
  $("progress").value = 0;
  const controller = new AbortController();
  stopped.then(() => controller.abort());
  const reached = settings.models.map(() => 0);

  async function read(model, column) {
    for await (const { words, duration } of transcribe(file, { model, hotwords: $("hotwords").value }, controller.signal)) {
      if (take === before) begin(file.name, file.name.replace(/\.\w+$/, ""), file);
      take.words[column] = take.words[column].concat(words);
      take.duration = duration;
      reached[column] = words.at(-1)?.end ?? duration;
      $("progress").value = reached.reduce((sum, seconds) => sum + seconds) / reached.length / (duration || 1);
      render(Math.min(...reached));
    }
  }
  await Promise.all(settings.models.map(read)).finally(() => controller.abort());
}

async function speak(stopped) {
  $("status").textContent = "Opening the microphone…";
  const microphone = await openMicrophone();
  const finished = settings.models.map(() => []);
  const reached = settings.models.map(() => 0);
  const streams = [];
  const before = take;

  function showRow(column, row) {
    const words = row.words.map((word, number) => ({ ...word, pending: number >= row.num_final }));
    const { words: columns } = take;
    const wasAtEnd = innerHeight + scrollY >= document.body.scrollHeight - 100;
    columns[column] = finished[column].concat(words);
    if (row.final) finished[column] = columns[column];
    reached[column] = columns[column].findLast((word) => !word.pending)?.end ?? 0;
    render(Math.min(...reached));
    if (wasAtEnd) $("paragraphs").lastChild?.scrollIntoView({ block: "nearest" });
  }

  try {
    for (const [column, model] of settings.models.entries()) {
      const query = { model, sample_rate: microphone.sampleRate, hotwords: $("hotwords").value };
      streams.push(await openStream(query, (row) => showRow(column, row)));
    }
    begin("Your recording", "recording", null);
    microphone.listen((samples) => {
      streams.forEach((stream) => stream.send(samples));
      take.duration += samples.length / microphone.sampleRate;
      const peak = samples.reduce((most, sample) => Math.max(most, Math.abs(sample)), 1) / 32768;
      $("level").value = 1 + Math.log10(peak) / 3;
      $("status").textContent = `Listening, ${clock(take.duration)}`;
    });
    await Promise.race([stopped, microphone.unplugged, ...streams.map((stream) => stream.ended)]);
  } finally {
    showState("finishing");
    const recording = await microphone.close();
    if (take !== before) setPlayable(recording);
    $("status").textContent = "Finishing…";
    streams.forEach((stream) => stream.send("finish"));
    await Promise.allSettled(streams.map((stream) => stream.ended));
  }
  await Promise.all(streams.map((stream) => stream.ended));
}

function columnHead(model, column) {
  const formats = { txt: "Text", srt: "SRT", vtt: "VTT" };
  const buttons = Object.entries(formats).map(([format, label]) => {
    const onclick = () => download(column, format).catch((error) => showProblem(error.message));
    return element("button", { onclick, title: `Download as .${format}` }, `↓ ${label}`);
  });
  return element("div", { className: "column row" }, element("strong", {}, model), ...buttons);
}

async function download(column, format) {
  const words = take.words[column];
  let blob = new Blob([`${textOf(words)}\n`], { type: "text/plain" });
  if (format !== "txt") {
    const json = { format, words, duration: take.duration };
    blob = await (await request("subtitles", { method: "POST", json })).blob();
  }
  const parts = [take.stem, ...(settings.models.length > 1 ? [settings.models[column]] : []), format];
  const link = element("a", { href: URL.createObjectURL(blob), download: parts.join(".") });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
