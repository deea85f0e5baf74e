// A spoken exchange over the Realtime API. The server finds the turns, and they join the conversation like any other.
import { newMessage, turnsOf } from "./conversation.js";
import { dataUrl, fromBase64 } from "./files.js";
import { aborted, listen } from "./microphone.js";
import * as server from "./server.js";
import { options } from "./settings.js";
import { RATE, byteLength, soundFile, speaker } from "./speaker.js";
import { changed, draw, progressed, refreshModel, state, work } from "./state.js";

const LISTENING = "Listening. Speak at any time.";

export function talk() {
  speaker.silence();
  work(async (signal) => {
    try {
      await refreshModel(signal);
      await Promise.race([converse(signal), aborted(signal)]);
    } catch (error) {
      if (!signal.aborted) throw error;
    } finally {
      state.work.controller.abort();
    }
  }, { talking: true, status: "Connecting…" });
}

// Throws when the line closes.
async function converse(signal) {
  const opening = [{ type: "session.update", session: session() }, ...(await history())];
  if (signal.aborted) return;
  const socket = server.realtime();
  const send = (event) => socket.readyState === WebSocket.OPEN && socket.send(JSON.stringify(event));
  const line = new Line(send);
  signal.addEventListener("abort", () => {
    socket.close();
    line.hangUp();
  });
  await new Promise((resolve, reject) => {
    socket.onclose = ({ reason }) => reject(new Error(reason || "The voice connection to the server has closed."));
    socket.onmessage = ({ data }) => line.receive(JSON.parse(data));
    socket.onopen = () => {
      opening.forEach(send);
      listen(signal, (audio) => send({ type: "input_audio_buffer.append", audio })).then(() => signal.aborted || tell(LISTENING), reject);
    };
  });
}

function tell(status) {
  state.work.status = status;
  draw();
}

function session() {
  const { temperature, max_tokens, audio } = options();
  const sound = { input: { transcription: {} }, output: { voice: audio?.voice } };
  return { type: "realtime", instructions: state.chat.settings.system.trim(), temperature, max_output_tokens: max_tokens, audio: sound };
}

// The line is told the words and the pictures so far.
function history() {
  const turns = turnsOf(state.chat.messages.filter((message) => !message.unsent), { inputs: ["image"] });
  return Promise.all(turns.filter(({ text, files }) => text || files.length).map(async ({ role, text, files }) => {
    const content = await Promise.all(files.map(async (file) => ({ type: "input_image", image_url: await dataUrl(file) })));
    if (text) content.push({ type: role === "user" ? "input_text" : "output_text", text });
    return { type: "conversation.item.create", item: { type: "message", role, content } };
  }));
}

class Line {
  #messages = new Map();  // by the id of the server's item
  #reply = null;  // the latest: { message, sound, item }

  constructor(send) {
    this.send = send;
  }

  receive(event) {
    const message = this.#messages.get(event.item_id ?? event.item?.id);
    switch (event.type) {
      case "input_audio_buffer.speech_started":
        this.#interrupt();
        return tell("Hearing you…");
      case "input_audio_buffer.committed":
        this.#messages.set(event.item_id, this.#add(newMessage("user")));
        this.send({ type: "conversation.item.retrieve", item_id: event.item_id });
        tell(LISTENING);
        break;
      case "conversation.item.retrieved": {
        const [{ audio, transcript }] = event.item.content;
        if (message.role === "user") message.files = [soundFile("Spoken turn", [fromBase64(audio)])];
        else message.text = transcript;  // as much of it as was heard
        break;
      }
      case "conversation.item.input_audio_transcription.completed":
        if (message) message.transcript = event.transcript;
        break;
      case "response.created":
        state.live = this.#add(newMessage("assistant", { ending: "interrupted" }));
        this.#reply = { message: state.live, sound: [] };
        break;
      case "response.output_text.delta":
      case "response.output_audio_transcript.delta":
        this.#reply.message.text += event.delta;
        return progressed();
      case "response.output_audio.delta":
        this.#messages.set((this.#reply.item = event.item_id), this.#reply.message);
        return void this.#reply.sound.push(speaker.play(event.delta));
      case "response.done": {
        const { status, status_details: details } = event.response;
        const ending = { cancelled: "interrupted", incomplete: "cut off at the limit" }[status] ?? "";
        Object.assign(this.#reply.message, { ending, problem: details?.error?.message ?? "" });
        this.#keepSound();
        break;
      }
      case "error":
        state.problem = event.error.message;
        break;
      default:
        return;
    }
    changed();
  }

  hangUp() {
    speaker.silence();
    if (state.live) this.#keepSound();
  }

  #add(message) {
    state.chat.messages.push(message);
    return message;
  }

  #keepSound() {
    const { message, sound } = this.#reply;
    if (sound.length) message.files = [soundFile("Speech", sound)];
    state.live = null;
  }

  // The model is to remember only what the user heard of its reply.
  #interrupt() {
    const left = speaker.silence(), { item, message, sound } = this.#reply ?? {};
    if (!item || !(left || state.live)) return;
    const heard = Math.max(0, byteLength(sound) / 2 / RATE - left);
    this.send({ type: "conversation.item.truncate", item_id: item, content_index: 0, audio_end_ms: Math.floor(1000 * heard) });
    this.send({ type: "conversation.item.retrieve", item_id: item });
    message.ending = "interrupted";
  }
}
