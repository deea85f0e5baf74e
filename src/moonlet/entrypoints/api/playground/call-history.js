// What a call is told of the conversation so far, as items of the Realtime API.
import { dataUrl } from "./files.js";
import { RATE, samplesOf } from "./speaker.js";

const MOST_SECONDS = 200;  // of sound in one item; in base64, not much more fits in an event

// Resolves to the items, and the names of the files that a call cannot take.
export async function historyOf(messages) {
  const items = [], leftOut = [];
  for (const { role, text, transcript, files } of messages.filter((message) => !message.unsent)) {
    const content = [], room = { samples: MOST_SECONDS * RATE };
    // The model remembers its own turns as text, and a spoken turn's transcript stands for its sound.
    for (const file of role === "user" && !transcript ? files : []) {
      const part = await partOf(file, room);
      if (!part) leftOut.push(file.name);
      content.push(part ?? { type: "input_text", text: `(A file was attached here: ${file.name})` });
    }
    const type = role === "user" ? "input_text" : "output_text";
    content.push(...[transcript, text].filter(Boolean).map((words) => ({ type, text: words })));
    if (content.length) items.push({ type: "message", role, content });
  }
  return { items, leftOut };
}

async function partOf(file, room) {
  if (file.kind === "image") return { type: "input_image", image_url: await dataUrl(file) };
  const samples = file.kind === "audio" && (await samplesOf(file).catch(() => null));
  if (!samples || samples.length > room.samples) return null;
  room.samples -= samples.length;
  return { type: "input_audio", audio: (await dataUrl({ ...file, blob: new Blob([samples]) })).split(",")[1] };
}
