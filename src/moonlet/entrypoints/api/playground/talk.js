// A spoken exchange over the Realtime API. The server finds the turns, and they join the conversation like any other.
import { historyOf } from "./call-history.js";
import { hasContent, newMessage } from "./conversation.js";
import { fromBase64 } from "./files.js";
import { aborted, listen } from "./microphone.js";
import * as server from "./server.js";
import { SILENT, options, wrongSetting } from "./settings.js";
import { RATE, byteLength, soundFile, speaker } from "./speaker.js";
import { capabilities, changed, draw, painters, progressed, refreshModel, startWork, state } from "./state.js";

const LISTENING = "Listening. Speak at any time.";

export function talk() {
  speaker.silence();
  startWork(async (work) => {
    const { chat, controller, signal } = work;
    try {
      await Promise.race([converse(work, await refreshModel(chat, signal)), aborted(signal)]);
    } catch (error) {
      if (!signal.aborted) throw error;
    } finally {
      controller.abort();
    }
  }, { talking: true, status: "Connecting…" });
}

// Throws when the line closes.
async function converse(work, model) {
  const { chat, signal } = work, { items, leftOut } = await historyOf(chat.messages);
  if (signal.aborted) return;
  if (leftOut.length) state.note = `A call cannot take ${new Intl.ListFormat("en").format(leftOut)}.`;
  const socket = server.realtime(model.id);
  const send = (event) => socket.readyState === WebSocket.OPEN && socket.send(JSON.stringify(event));
  const line = new Line(work, send);

  let sent;
  const sendSettings = () => {
    if (wrongSetting()) return;
    const session = sessionOf(chat.settings, model);
    if (JSON.stringify(session) !== sent) send({ type: "session.update", session });
    sent = JSON.stringify(session);
  };
  signal.addEventListener("abort", () => {
    painters.delete(sendSettings);
    socket.close();
    line.hangUp();
  });
  await new Promise((resolve, reject) => {
    socket.onclose = ({ reason }) => reject(new Error(reason || "The voice connection to the server has closed."));
    socket.onmessage = ({ data }) => line.receive(JSON.parse(data));
    socket.onopen = () => {
      sendSettings();
      painters.add(sendSettings);
      items.forEach((item) => send({ type: "conversation.item.create", item }));
      listen(signal, (audio) => send({ type: "input_audio_buffer.append", audio })).then(() => line.tell(LISTENING), reject);
    };
  });
}

// It names every setting, so that one which has been emptied goes back to the server's default.
function sessionOf(settings, model) {
  const { temperature = null, max_tokens = "inf", audio, chat_template_kwargs: switches } = options(settings, model);
  const voice = settings.voice === SILENT ? undefined : audio?.voice ?? capabilities(model).voices[0];
  return {
    type: "realtime",
    instructions: settings.system.trim(),
    temperature,
    max_output_tokens: max_tokens,
    reasoning: switches ? { effort: switches.thinking ? "medium" : "minimal" } : null,
    output_modalities: [voice ? "audio" : "text"],
    audio: { input: { transcription: {} }, output: { voice } },
  };
}

class Line {
  #messages = new Map();  // by the id of the server's item
  #reply = null;  // the latest: { message, sound, item }

  constructor(work, send) {
    this.work = work;
    this.send = send;
  }

  tell(status) {
    this.work.status = status;
    draw();
  }

  receive(event) {
    const message = this.#messages.get(event.item_id ?? event.item?.id);
    switch (event.type) {
      case "input_audio_buffer.speech_started":
        this.#interrupt();
        return this.tell("Hearing you…");
      case "input_audio_buffer.committed":
        this.#messages.set(event.item_id, this.#add(newMessage("user")));
        this.send({ type: "conversation.item.retrieve", item_id: event.item_id });
        this.tell(LISTENING);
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
        this.work.live = this.#add(newMessage("assistant", { ending: "interrupted" }));
        this.#reply = { message: this.work.live, sound: [] };
        break;
      case "response.output_text.delta":
      case "response.output_audio_transcript.delta":
        this.#reply.message.text += event.delta;
        return progressed(this.work.chat);
      case "response.output_audio.delta":
        this.#messages.set((this.#reply.item = event.item_id), this.#reply.message);
        return void this.#reply.sound.push(speaker.play(this.#reply.message, event.delta));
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
    changed(this.work.chat);
  }

  hangUp() {
    speaker.silence();
    if (this.work.live) this.#keepSound();
    // The sound of the last turn may not have come back yet.
    const { chat } = this.work, turns = [...this.#messages.values()];
    chat.messages = chat.messages.filter((message) => hasContent(message) || !turns.includes(message));
  }

  #add(message) {
    this.work.chat.messages.push(message);
    return message;
  }

  #keepSound() {
    const { message, sound } = this.#reply;
    if (sound.length) message.files = [soundFile("Speech", sound)];
    this.work.live = null;
  }

  // The model is to remember only what the user heard of its reply.
  #interrupt() {
    const left = speaker.silence(), { item, message, sound } = this.#reply ?? {};
    if (!item || !(left || this.work.live)) return;
    const heard = Math.max(0, byteLength(sound) / 2 / RATE - left);
    this.send({ type: "conversation.item.truncate", item_id: item, content_index: 0, audio_end_ms: Math.floor(1000 * heard) });
    this.send({ type: "conversation.item.retrieve", item_id: item });
    message.ending = "interrupted";
  }
}
