// Calls to the server. Addresses are relative, so that the page also works below a proxy's path.

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

const UNREACHABLE = "The server does not answer. Check that it is still running.";
const key = () => sessionStorage.getItem("key");

export async function request(path, { json, ...options } = {}) {
  const headers = key() ? { Authorization: `Bearer ${encodeHeader(key())}` } : {};
  if (json) {
    headers["Content-Type"] = "application/json";
    options.body = JSON.stringify(json);
  }
  const response = await fetch(path, { ...options, headers }).catch(rethrow);
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(body?.error?.message ?? `The server answers ${response.status}.`, response.status);
}

// A header cannot hold other characters than a key may have, so those just make it a wrong key.
const encodeHeader = (text) => text.replace(/[^!-~]/g, "?");

function rethrow(error) {
  throw error.name === "AbortError" ? error : new Refusal(UNREACHABLE);
}

// Yield the words of a file as the server finds them, each time with the recording's duration.
export async function* transcribe(file, fields, signal) {
  const body = new FormData();
  for (const [name, value] of Object.entries({ ...fields, stream: true, file })) body.append(name, value);
  const response = await request("v1/audio/transcriptions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = ""; ; ) {
    const { value, done } = await reader.read().catch(rethrow);
    if (done) throw new Refusal(UNREACHABLE);
    const events = (held + value).split("\n\n");
    held = events.pop();
    for (const event of events.map((line) => JSON.parse(line.slice("data: ".length)))) {
      if (event.error) throw new Refusal(event.error.message);
      yield { words: withSpaces(event.delta ?? "", event.words ?? []), duration: event.duration };
      if (event.type === "transcript.text.done") return;
    }
  }
}

// Open a live stream. `onRow` gets each row, and `ended` settles once the last has come.
export async function openStream(query, onRow) {
  const address = new URL(`v1/audio/stream?${new URLSearchParams(query)}`, location.href);
  address.protocol = address.protocol.replace("http", "ws");
  const hex = (text) => Array.from(text, (c) => c.charCodeAt(0).toString(16).padStart(2, "0")).join("");
  const socket = new WebSocket(address, ["asr", ...(key() ? [`key.${hex(key())}`] : [])]);
  const ended = new Promise((resolve, reject) => {
    socket.onmessage = ({ data }) => {
      const row = JSON.parse(data);
      if (row.error) reject(new Refusal(row.error.message));
      else onRow({ ...row, words: withSpaces(row.text, row.words) });
    };
    socket.onclose = ({ code }) => {
      if (code === 1000) resolve();
      else reject(new Refusal(code === 1001 ? "The server has been stopped." : UNREACHABLE));
    };
  });
  await Promise.race([ended, new Promise((resolve) => (socket.onopen = resolve))]);
  return { ended, send: (message) => socket.readyState === WebSocket.OPEN && socket.send(message) };
}

// Note whether the text has a space before each word, which Chinese or Thai has not.
function withSpaces(text, words) {
  let position = 0;
  return words.map((word) => {
    const start = text.indexOf(word.word, position);
    const spaced = start > position || (!start && !SPACELESS.test(word.word[0]));
    position = start + word.word.length;
    return { ...word, spaced };
  });
}

export const SPACELESS = /[\u0e00-\u109f\u1780-\u17ff\u3001-\u312f\u3400-\u9fff]/;
