// Lay out one or two transcripts in paragraphs, so that the same speech stands side by side.

import { matches } from "./differences.js";
import { clock, element } from "./dom.js";
import { wordNodes } from "./words.js";

const PAUSE_SECONDS = 1.5;
const SHORT_SECONDS = 10; // After this long, a paragraph also ends with a sentence.
const LONG_SECONDS = 30;
const FULL_STOP = /[.!?。！？]$/;

// Bring the container up to date, and return the number of the first transcript's words that
// differ, or of the second's if those are more. Words after `settled` seconds are not compared.
export function showParagraphs(container, transcripts, names, settled) {
  const shown = transcripts.length > 1 ? withDifferences(transcripts, settled) : transcripts;
  const starts = paragraphStarts(shown);
  const paragraphs = starts.map(() => shown.map(() => []));
  shown.forEach((words, column) => {
    let number = 0;
    for (const word of words) {
      while ((word.anchor ?? word.start) >= starts[number + 1]) number++;
      paragraphs[number][column].push(word);
    }
  });
  paragraphs.forEach((columns, number) => {
    // A paragraph that has not changed keeps its nodes, and so a reader's selection.
    const content = JSON.stringify(columns);
    const old = container.children[number];
    if (old?.shownContent === content) return;
    const node = element("div", { className: "paragraph", shownContent: content }, element("time", {}, clock(starts[number])));
    columns.forEach((words, column) => {
      const cell = element("p", { className: "words", dir: "auto" }, ...words.flatMap(wordNodes));
      if (columns.length > 1) cell.dataset.model = names[column];
      node.append(cell);
    });
    if (old) old.replaceWith(node);
    else container.append(node);
  });
  while (container.children.length > paragraphs.length) container.lastChild.remove();
  return Math.max(...shown.map((words) => words.filter((word) => word.differs).length));
}

function withDifferences(transcripts, settled) {
  const [first, second] = transcripts.map((words) => words.map((word) => ({ ...word, differs: word.end <= settled })));
  for (const [one, other] of matches(first, second)) {
    first[one].differs = second[other].differs = false;
    second[other].anchor = first[one].start; // The two runs' times differ a little.
  }
  return [first, second];
}

function paragraphStarts([words, others]) {
  const starts = [];
  const leading = words.length ? words : others ?? [];
  const hasStops = leading.some(({ word }) => FULL_STOP.test(word));
  leading.forEach((word, number) => {
    const before = leading[number - 1];
    const pause = before ? word.start - before.end : Infinity;
    const length = word.start - starts.at(-1);
    const isBoundary = hasStops ? FULL_STOP.test(before?.word) : pause > 0.5;
    const mayBreak = !before || !word.differs || length > LONG_SECONDS;
    if (mayBreak && (pause > PAUSE_SECONDS || length > (isBoundary ? SHORT_SECONDS : LONG_SECONDS))) starts.push(word.start);
  });
  return starts;
}
