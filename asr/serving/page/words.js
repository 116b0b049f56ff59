// Show words, and play one when it is clicked.

import { element } from "./dom.js";

const DOUBTFUL_BELOW = 0.7; // About half of a published model's wrong words are below this.
const LEAD_SECONDS = 0.25; // A model's times lie inside a word's sound.
const TAIL_SECONDS = 0.35;

export const isDoubtful = (word) => !word.pending && word.confidence < DOUBTFUL_BELOW;

export const textOf = (words) => words.map((word) => (word.spaced ? " " : "") + word.word).join("").trim();

// Return a word's node, after a space if it has one.
export function wordNodes(word) {
  const node = element("span", { className: "word" }, word.word);
  node.classList.toggle("pending", Boolean(word.pending));
  node.classList.toggle("differs", Boolean(word.differs));
  node.classList.toggle("doubtful", isDoubtful(word));
  if (word.start !== undefined) {
    Object.assign(node.dataset, { start: word.start, end: word.end });
    node.title = `${Math.round(100 * word.confidence)}% sure`;
  }
  return word.spaced ? [" ", node] : [node];
}

// A click plays that word alone, or goes on from it if the player is playing.
export function playWordsOf(container, player) {
  let stopAt = Infinity;
  let playing = null;

  container.addEventListener("click", ({ target }) => {
    if (!target.dataset.start || !container.classList.contains("playable")) return;
    if (player.paused || stopAt < Infinity) stopAt = Number(target.dataset.end) + TAIL_SECONDS;
    player.currentTime = Math.max(target.dataset.start - LEAD_SECONDS, 0);
    player.play().catch(() => {});
  });

  player.addEventListener("play", () => {
    const nodes = [...container.querySelectorAll("[data-start]")];
    const spans = nodes.map(({ dataset }) => [Number(dataset.start), Number(dataset.end)]);
    const timer = setInterval(() => {
      const now = player.currentTime;
      const node = player.paused ? null : nodes[spans.findIndex(([start, end]) => start <= now && now < end + 0.1)];
      if (node !== playing) playing?.classList.remove("playing");
      (playing = node)?.classList.add("playing");
      if (now >= stopAt) player.pause();
      if (player.paused && !playing) clearInterval(timer);
    }, 25);
  });
  player.addEventListener("pause", () => (stopAt = Infinity));
}
