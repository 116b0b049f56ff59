// Helpers for the page. Text only ever enters it as text nodes, never as markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function showProblem(message) {
  $("problem").textContent = message ?? "";
  $("problem").hidden = !message;
}

export function clock(seconds) {
  const whole = Math.floor(seconds);
  const two = (number) => String(number % 60).padStart(2, "0");
  const minutes = Math.floor(whole / 60);
  return `${minutes < 60 ? minutes : `${Math.floor(minutes / 60)}:${two(minutes)}`}:${two(whole)}`;
}

export const count = (number) => number.toLocaleString("en");

// Give an <audio> a blob to play, or hide it, and free the blob that it had.
export function setAudio(player, blob) {
  player.pause();
  URL.revokeObjectURL(player.src);
  player.hidden = !blob;
  if (blob) player.src = URL.createObjectURL(blob);
}
