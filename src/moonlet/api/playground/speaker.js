// Plays a WAV file of mono 16-bit samples while it is still arriving.
const HEADER_BYTES = 44;

export class Speaker {
  #context = new AudioContext();
  #pieces = [];
  #nextStart = 0;

  add(base64) {
    let bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
    if (!bytes.length) return;
    if (this.#pieces.push(bytes) === 1) bytes = bytes.slice(HEADER_BYTES);
    if (!bytes.length) return;
    const samples = new Int16Array(bytes.buffer), rate = this.#header().getUint32(24, true);
    const buffer = this.#context.createBuffer(1, samples.length, rate);
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    this.#nextStart = Math.max(this.#nextStart, this.#context.currentTime);
    source.start(this.#nextStart);
    this.#nextStart += buffer.duration;
  }

  silence() {
    if (this.#context.state !== "closed") this.#context.close();
  }

  // All that arrived, with the lengths that a stream's header could not know. Null if it was no sound.
  file() {
    const size = this.#pieces.reduce((sum, piece) => sum + piece.length, 0);
    if (size <= HEADER_BYTES) return null;
    this.#header().setUint32(4, size - 8, true);
    this.#header().setUint32(40, size - HEADER_BYTES, true);
    return new Blob(this.#pieces, { type: "audio/wav" });
  }

  #header() {
    return new DataView(this.#pieces[0].buffer);
  }
}
