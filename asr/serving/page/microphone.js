// Record the microphone as 16-bit samples.

const REASONS = {
  NotAllowedError: "The browser keeps the microphone from this page. Allow it in the address bar.",
  NotFoundError: "No microphone was found. Connect one, or choose a file.",
};

export async function openMicrophone() {
  if (!navigator.mediaDevices) {
    throw new Error("Browsers give the microphone only to HTTPS pages and to localhost. Start the server with --certificate, or choose a file.");
  }
  // A browser's noise suppression is made for listeners, and takes away sounds that a model needs.
  const audio = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
  const media = await navigator.mediaDevices.getUserMedia({ audio }).catch((error) => {
    throw new Error(REASONS[error.name] ?? `The microphone cannot be opened: ${error.message}`);
  });
  const context = new AudioContext();
  await context.audioWorklet.addModule("page/capture.js");
  const capture = new AudioWorkletNode(context, "capture", { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" });
  const pieces = [];
  let onSamples = () => {};
  const drained = new Promise((resolve) => {
    capture.port.onmessage = ({ data }) => {
      pieces.push(data.samples);
      onSamples(data.samples);
      if (data.isLast) resolve();
    };
  });
  context.createMediaStreamSource(media).connect(capture);
  await context.resume();

  return {
    sampleRate: context.sampleRate,
    unplugged: new Promise((resolve) => (media.getTracks()[0].onended = resolve)),
    // The listener first gets what has been said since the microphone opened.
    listen(listener) {
      pieces.forEach((onSamples = listener));
    },
    // Stop, and return all that was recorded as a WAV file.
    async close() {
      capture.port.postMessage("flush");
      await drained;
      capture.port.onmessage = null;
      media.getTracks().forEach((track) => track.stop());
      context.close();
      return asWav(pieces, context.sampleRate);
    },
  };
}

function asWav(pieces, rate) {
  const size = pieces.reduce((sum, piece) => sum + piece.byteLength, 0);
  const [monoPcm, twoBytesOf16Bits] = [0x10001, 0x100002];
  const format = Uint32Array.of(16, monoPcm, rate, 2 * rate, twoBytesOf16Bits);
  const header = ["RIFF", Uint32Array.of(36 + size), "WAVEfmt ", format, "data", Uint32Array.of(size)];
  return new Blob([...header, ...pieces], { type: "audio/wav" });
}
