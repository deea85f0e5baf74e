// Plays a reply's sound while it is still arriving, and lets one thing play at a time. All of it is mono, in 16-bit samples.
import { fromBase64, newFile } from "./files.js";
import { draw, shownMessages } from "./state.js";

export const RATE = 24000;

let context = null, end = 0, queued = 0;
let speaking = null;  // the message whose sound was queued last
const silenced = new WeakSet();  // messages of which no more is to be played

export const speaker = {
  get playing() {
    return queued > 0;
  },

  // Queues a piece of a message's sound, and returns its bytes.
  play(message, base64) {
    const bytes = fromBase64(base64);
    if (!shownMessages().includes(message)) silenced.add(message);
    if (!silenced.has(message) && bytes.length) {
      pausePlayers();
      speaking = message;
      enqueue(new Int16Array(bytes.buffer));
    }
    return bytes;
  },

  // Returns how many seconds were still to be played.
  silence() {
    const left = context ? Math.max(0, end - context.currentTime) : 0;
    if (speaking) silenced.add(speaking);
    context?.close();
    [context, end, queued, speaking] = [null, 0, 0, null];
    return left;
  },

  // A message is silenced when it leaves the page, and when its sound is taken out of it.
  follow(live) {
    const stays = shownMessages().some(({ id, files }) => id === speaking?.id && (files.length || speaking === live));
    if (speaking && !stays) this.silence();
  },
};

function enqueue(samples) {
  context ??= new AudioContext({ sampleRate: RATE });
  const buffer = context.createBuffer(1, samples.length, RATE);
  buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
  const source = new AudioBufferSourceNode(context, { buffer });
  source.onended = () => source.context === context && --queued === 0 && draw();
  source.connect(context.destination);
  end = Math.max(end, context.currentTime);
  source.start(end);
  end += buffer.duration;
  queued++;
}

function pausePlayers(except) {
  for (const player of document.querySelectorAll("audio, video")) if (player !== except) player.pause();
}

document.addEventListener("play", ({ target }) => {
  if (target.paused) return;  // something else has begun since
  pausePlayers(target);
  speaker.silence();
  draw();
}, { capture: true });

export const byteLength = (pieces) => pieces.reduce((sum, piece) => sum + piece.length, 0);

export function soundFile(name, pieces) {
  const size = byteLength(pieces), words = (...values) => new Uint32Array(values), halves = (...values) => new Uint16Array(values);
  const format = [halves(1, 1), words(RATE, 2 * RATE), halves(2, 16)];  // PCM, channels; samples, bytes a second; bytes, bits
  return newFile(name, "audio", ["RIFF", words(36 + size), "WAVEfmt ", words(16), ...format, "data", words(size), ...pieces], "audio/wav");
}

// Rejects if the browser cannot read the file.
export async function samplesOf({ blob }) {
  const decoded = await new OfflineAudioContext(1, 1, RATE).decodeAudioData(await blob.arrayBuffer());
  const channels = Array.from({ length: decoded.numberOfChannels }, (_, channel) => decoded.getChannelData(channel));
  const mean = (at) => channels.reduce((sum, channel) => sum + channel[at], 0) / channels.length;
  return Int16Array.from(channels[0], (_, at) => Math.max(-32768, Math.min(32767, 32768 * mean(at))));
}
