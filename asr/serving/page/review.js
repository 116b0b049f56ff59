// The view in which someone hears each utterance, and accepts, edits or drops its transcript.

import { request, SPACELESS, transcribe } from "./api.js";
import { matches } from "./differences.js";
import { $, count, element, setAudio, showProblem } from "./dom.js";
import { playWordsOf, textOf, wordNodes } from "./words.js";

const DECISIONS = { accept: "Accepted", edit: "Edited", drop: "Dropped" };
const PUNCTUATION = /[.,;:!?…"“”„«»¿¡。，、！？]/u;

let state; // What the server last said about the review.
let item; // The present utterance.
let reading = null; // The words that the model writes for it, once they are known.
let loading = new AbortController();
let isBusy = false;
let lastDecided = null; // The number of the utterance that Undo goes back to.

const ACTIONS = {
  accept: () => decide("accept"),
  drop: () => decide("drop"),
  edit: () => $("text").focus(),
  take() {
    setText(inStyleOf(item.text, textOf(reading)));
    $("text").focus();
  },
  play: () => ($("clip").paused ? $("clip").play().catch(() => {}) : $("clip").pause()),
  previous: () => act(() => goTo(item.number - 1)),
  next: () => act(() => goTo(item.number + 1)),
  undo: () => act(undo),
};
const KEYS = { Enter: "accept", e: "edit", m: "take", d: "drop", u: "undo", " ": "play", ArrowLeft: "previous", ArrowRight: "next" };

export async function startReviewing() {
  for (const [name, action] of Object.entries(ACTIONS)) {
    $(name).onclick = () => {
      $("item").focus({ preventScroll: true }); // Or Enter and Space would press this button again.
      action();
    };
    $(name).onmousedown = (event) => event.preventDefault(); // The card would shift under the click.
  }
  $("text").oninput = () => setText($("text").value);
  $("clip").onfocus = () => $("item").focus({ preventScroll: true });
  addEventListener("keydown", onKey);
  addEventListener("resize", fitText);
  playWordsOf($("reading-words"), $("clip"));
  await goTo(null);
}

function onKey(event) {
  if ($("review-view").hidden || event.isComposing) return;
  let name = KEYS[event.key.length === 1 ? event.key.toLowerCase() : event.key];
  if (event.target === $("text")) {
    if (event.key === "Escape") {
      setText(savedText());
      $("item").focus();
    }
    if (!(name === "accept" || (name === "play" && event.ctrlKey))) return;
  } else if (event.ctrlKey || event.metaKey || event.altKey) return;
  else if (event.target.closest("button, a") && (name === "accept" || name === "play")) return;
  if (!name) return;
  event.preventDefault();
  const movesOnly = name === "previous" || name === "next";
  if (!$(name).disabled && (movesOnly || !event.repeat)) ACTIONS[name]();
}

// Keys that are pressed while the server works are ignored, so that none decides an unseen text.
async function act(step) {
  if (isBusy) return;
  isBusy = $("text").readOnly = true;
  try {
    showProblem(null);
    await step();
  } catch (error) {
    showProblem(error.message);
  }
  isBusy = $("text").readOnly = false;
}

async function save(target, decision, text) {
  const json = { identity: target.identity, decision, text };
  const response = await request(`review/${target.number}`, { method: "PUT", json }).catch((error) => {
    throw new Error(`This decision is not saved. ${error.message}`);
  });
  return response.json();
}

function decide(decision) {
  return act(async () => {
    show(await save(item, decision, $("text").value), true);
    lastDecided = item;
    $("review-note").hidden = !item.unknown.length;
    $("review-note").textContent = `Number ${count(item.number + 1)} is saved. It has ${item.unknown.join(" ")}, which this model's tokens lack. Write numbers and signs as the other texts do.`;
    const next = item.number + 1 < state.total ? item.number + 1 : state.first_undecided;
    if (next !== null) await goTo(next);
  });
}

async function undo() {
  const target = item.decision ? item : lastDecided;
  const answer = await save(target, "undo", "");
  if (target.edited !== undefined) sessionStorage.setItem(draftKey(target), target.edited);
  lastDecided = null;
  $("review-note").hidden = true;
  show(answer);
}

async function goTo(number) {
  show(await (await request(number === null ? "review" : `review/${number}`)).json());
}

const savedText = () => item.edited ?? item.text;
const draftKey = ({ identity }) => `draft ${identity}`;

// Text that is not saved yet is kept as a draft, which outlasts a reload and a stopped server.
function setText(text) {
  if ($("text").value !== text) $("text").value = text;
  const isChanged = text !== savedText();
  if (isChanged) sessionStorage.setItem(draftKey(item), text);
  else sessionStorage.removeItem(draftKey(item));
  $("accept-label").textContent = isChanged ? "Save" : "Accept";
  showBadge($("item-decision"), item.decision);
  if (isChanged) Object.assign($("item-decision"), { className: "badge", textContent: "Not saved yet" });
  fitText();
  showReading();
}

export function fitText() {
  $("text").style.height = "auto";
  $("text").style.height = `${$("text").scrollHeight + 2}px`;
}

function show(answer, isJustSaved = false) {
  const before = item;
  state = answer;
  item = state.items.find(({ number }) => number === state.number);
  if (isJustSaved) sessionStorage.removeItem(draftKey(item));
  if (before?.number !== item.number || before.identity !== item.identity) loadAudio(Boolean(before));
  showSummary();
  const score = item.score === null ? "" : state.kind === "audit" ? `suspicion ${item.score.toFixed(1)}` : `confidence ${item.score.toFixed(2)}`;
  $("item-number").textContent = `${count(item.number + 1)} of ${count(state.total)}`;
  $("item-facts").textContent = [score, item.id].filter(Boolean).join(" · ");
  $("item-remark").textContent = item.remark;
  $("item-remark").hidden = !item.remark;
  $("item").classList.toggle("dropped", item.decision === "drop");
  $("text-label").textContent = item.is_model_labelled && item.decision !== "edit" ? "Transcript, as a model labelled it" : "Transcript";
  $("previous").disabled = item.number === 0;
  $("next").disabled = item.number + 1 === state.total;
  $("undo").disabled = !(item.decision || lastDecided);
  setText(sessionStorage.getItem(draftKey(item)) ?? savedText());
  $("neighbours").replaceChildren(...state.items.map(neighbour));
  $("item").focus({ preventScroll: true });
}

function showSummary() {
  const counts = Object.entries(DECISIONS).map(([key, word]) => `${count(state.counts[key] ?? 0)} ${word.toLowerCase()}`);
  const numDecided = Object.values(state.counts).reduce((sum, number) => sum + number, 0);
  $("review-file").textContent = state.file.split("/").at(-1);
  $("review-counts").textContent = [...counts, `${count(state.total - numDecided)} left`].join(" · ");
  $("review-progress").value = numDecided / state.total;
  $("review-done").hidden = state.first_undecided !== null;
  $("review-setting").textContent = `data.corrections=${state.corrections}`;
  $("review-trust").textContent = trust(state.validation);
}

function trust(validation) {
  if (!validation) {
    return "How often the model is wrong is not known yet. Run asr.evaluate on its validation split.";
  }
  const { wer, cer, is_normalised } = validation;
  const rules = is_normalised ? ", without case and punctuation" : "";
  return `On validation, the model itself gets ${wer.toFixed(1)}% of words and ${cer.toFixed(1)}% of characters wrong${rules}.`;
}

function showBadge(node, decision) {
  return Object.assign(node, { className: `badge ${decision ?? ""}`, textContent: DECISIONS[decision] ?? "" });
}

function neighbour({ number, text, edited, decision }) {
  const button = element(
    "button",
    { onclick: () => act(() => goTo(number)) },
    element("span", { className: "muted" }, count(number + 1)),
    element("span", { className: "excerpt", dir: "auto" }, edited ?? text),
    showBadge(element("span"), decision),
  );
  if (number === item.number) button.setAttribute("aria-current", "true");
  return element("li", {}, button);
}

// Fetch the present utterance's audio, and unless an audit has them, the model's words for it.
async function loadAudio(playsAtOnce) {
  loading.abort();
  const { signal } = (loading = new AbortController());
  reading = item.hypothesis === null ? null : split(item.hypothesis);
  URL.revokeObjectURL($("clip").src);
  $("clip").removeAttribute("src"); // The last utterance's audio must not play beside this text.
  $("clip").load();
  try {
    const blob = await (await request(`review/${item.number}/audio`, { signal })).blob();
    setAudio($("clip"), blob);
    if (playsAtOnce) $("clip").play().catch(() => {});
    if (reading) return;
    const words = [];
    for await (const part of transcribe(blob, {}, signal)) words.push(...part.words);
    reading = words;
    showReading();
  } catch (error) {
    if (!signal.aborted) showProblem(error.message);
  }
}

// Show the model's words, with those that the text lacks marked, and those that it adds struck out.
function showReading() {
  $("reading").hidden = $("take").disabled = !reading;
  if (!reading) return;
  const written = split($("text").value);
  const pairs = matches(written, reading);
  const nodes = [];
  let [inText, inReading] = [0, 0];
  for (const [nextInText, nextInReading] of [...pairs, [written.length, reading.length]]) {
    const others = reading.slice(inReading, nextInReading);
    if (!others.length && nextInText > inText) nodes.push(" ", element("del", {}, textOf(written.slice(inText, nextInText))));
    nodes.push(...others.flatMap((word) => wordNodes({ ...word, differs: true })));
    nodes.push(...reading.slice(nextInReading, nextInReading + 1).flatMap(wordNodes));
    [inText, inReading] = [nextInText + 1, nextInReading + 1];
  }
  const agrees = pairs.length === written.length && pairs.length === reading.length;
  $("reading-label").textContent = agrees ? "The model hears the same words" : reading.length ? "The model hears" : "The model hears no words";
  $("reading-words").classList.toggle("playable", item.hypothesis === null);
  $("reading-words").replaceChildren(...nodes);
}

// Write the model's text in capitals, in small letters or without punctuation, if the corpus's is.
function inStyleOf(example, text) {
  if (!/\p{L}/u.test(example)) return text;
  if (!PUNCTUATION.test(example)) text = text.replace(new RegExp(PUNCTUATION, "gu"), "").replace(/\s+/g, " ").trim();
  if (example === example.toUpperCase() && example !== example.toLowerCase()) return text.toUpperCase();
  return example === example.toLowerCase() && example !== example.toUpperCase() ? text.toLowerCase() : text;
}

function split(text) {
  const units = (word) => (SPACELESS.test(word) ? word.match(/\P{M}\p{M}*/gu) : [word]);
  const words = text.split(/\s+/).filter(Boolean);
  return words.flatMap((word) => units(word).map((unit, number) => ({ word: unit, spaced: !number })));
}
