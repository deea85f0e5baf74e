// Plays sound while it is still arriving. All of it is mono, in 16-bit samples.
import { fromBase64, newFile } from "./files.js";

export const RATE = 24000;

let context = null, end = 0;

export const speaker = {
  // Queues a piece, and returns its bytes.
  play(base64) {
    const bytes = fromBase64(base64), samples = new Int16Array(bytes.buffer);
    context ??= new AudioContext({ sampleRate: RATE });
    const buffer = context.createBuffer(1, samples.length, RATE);
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(context.destination);
    end = Math.max(end, context.currentTime);
    source.start(end);
    end += buffer.duration;
    return bytes;
  },

  // Returns how many seconds were still to be played.
  silence() {
    const left = context ? Math.max(0, end - context.currentTime) : 0;
    context?.close();
    [context, end] = [null, 0];
    return left;
  },
};

export const byteLength = (pieces) => pieces.reduce((sum, piece) => sum + piece.length, 0);

export function soundFile(name, pieces) {
  const size = byteLength(pieces), words = (...values) => new Uint32Array(values), halves = (...values) => new Uint16Array(values);
  const format = [halves(1, 1), words(RATE, 2 * RATE), halves(2, 16)];  // PCM, channels; samples, bytes a second; bytes, bits
  return newFile(name, "audio", ["RIFF", words(36 + size), "WAVEfmt ", words(16), ...format, "data", words(size), ...pieces], "audio/wav");
}
