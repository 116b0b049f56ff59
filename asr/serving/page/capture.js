// This runs on the browser's audio thread, and posts 16-bit samples a tenth of a second at a time.

registerProcessor(
  "capture",
  class extends AudioWorkletProcessor {
    piece = new Int16Array(Math.round(sampleRate / 10));
    size = 0;

    constructor() {
      super();
      this.port.onmessage = () => this.post(true);
    }

    post(isLast) {
      this.port.postMessage({ samples: this.piece.slice(0, this.size), isLast });
      this.size = 0;
    }

    process([[samples = []]]) {
      for (const sample of samples) {
        this.piece[this.size++] = Math.round(32767 * Math.max(-1, Math.min(1, sample)));
        if (this.size === this.piece.length) this.post(false);
      }
      return true;
    }
  },
);
