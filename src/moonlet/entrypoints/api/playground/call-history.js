// What a call is told of the conversation so far, as items of the Realtime API.
import { dataUrl } from "./files.js";
import { samplesOf } from "./speaker.js";

const MOST_BYTES = 12e6;  // of files in one item; in base64, not much more fits in an event, and a larger one ends the call

// Resolves to the items, and the names of the files that a call cannot take.
export async function historyOf(messages) {
  const items = [], leftOut = [];
  for (const { role, text, transcript, files } of messages.filter((message) => !message.unsent)) {
    const content = [], room = { bytes: MOST_BYTES };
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
  const blob = await contentsOf(file);
  if (!blob || blob.size > room.bytes) return null;
  room.bytes -= blob.size;
  const url = await dataUrl({ ...file, blob });
  return file.kind === "image" ? { type: "input_image", image_url: url } : { type: "input_audio", audio: url.split(",")[1] };
}

// A call takes images as they are, and sound as bare samples. Null for anything else.
async function contentsOf(file) {
  if (file.kind === "audio") return samplesOf(file).then((samples) => new Blob([samples]), () => null);
  return file.kind === "image" ? file.blob : null;
}
