// The draft, and the ways to add to it and send it.
import { newMessage } from "./conversation.js";
import { button, byId, drawChildren, onEscape, setText } from "./dom.js";
import { KINDS, readFile } from "./files.js";
import { submitOnEnter } from "./log.js";
import { record } from "./microphone.js";
import { answer } from "./reply.js";
import { checkSettings } from "./settings.js";
import { speaker } from "./speaker.js";
import { capabilities, changed, draw, guarded, refreshModel, state, stop, update } from "./state.js";
import { talk } from "./talk.js";

export const kinds = () => capabilities().inputs.filter((kind) => kind in KINDS);
export const kindsInWords = (type) => new Intl.ListFormat("en", { type }).format(kinds().map((kind) => KINDS[kind].plural));

export function drawComposer() {
  const { chat: { draft }, work, recording } = state;
  if (byId("prompt").value !== draft.text) byId("prompt").value = draft.text;
  drawChildren(byId("attachments"), draft.files.map((file) => [
    file.id,
    () => button(`× ${file.name}`, () => detach(file.id), { title: "Remove", ariaLabel: `Remove ${file.name}` }),
  ]));
  byId("files").accept = kinds().map((kind) => KINDS[kind].picker).join(",");
  setText(byId("record"), recording ? "Stop recording" : "Record");
  byId("record").ariaPressed = Boolean(recording);
  byId("record").disabled = Boolean(work?.talking);
  byId("talk").disabled = Boolean(work || recording);
  setText(byId("stop"), work?.talking ? "Hang up" : "Stop");
  byId("stop").hidden = !work && !speaker.playing;
  byId("send").hidden = Boolean(work);
}

function detach(id) {
  state.chat.draft.files = state.chat.draft.files.filter((file) => file.id !== id);
  changed();
}

let attaching = Promise.resolve();  // files join in the order given, and before the draft is sent

function attach(given) {
  const files = [...given], { chat } = state;
  attaching = attaching.then(guarded(async () => {
    if (!state.model) await refreshModel(state.chat);
    const refused = new Map();  // names, by the reason
    for (const each of files) {
      try {
        const file = await readFile(each);
        if (!kinds().includes(file.kind)) throw new Error(`this model takes ${kindsInWords("conjunction") || "only text"}`);
        chat.draft.files.push(file);
      } catch ({ message }) {
        refused.set(message, [...(refused.get(message) ?? []), each.name]);
      }
    }
    const listed = (names) => `${new Intl.ListFormat("en").format(names)} ${names.length > 1 ? "were" : "was"}`;
    state.problem = [...refused].map(([reason, names]) => `${listed(names)} left out: ${reason}.`).join(" ");
    changed(chat);
  }));
}

function startRecording() {
  const controller = new AbortController();
  const done = guarded(async () => {
    const file = await record(controller.signal);
    if (file) attach([file]);
  })().then(() => {
    controller.abort();
    update({ recording: null });
  });
  update({ recording: { controller, done } });
}

async function stopRecording() {
  state.recording?.controller.abort();
  await state.recording?.done;
}

async function send(event) {
  event.preventDefault();
  await stopRecording();
  await attaching;
  const { chat } = state, { text, files } = chat.draft;
  if (state.work || !(text.trim() || files.length)) return;
  checkSettings();
  chat.draft = { text: "", files: [] };
  answer(chat.messages.push(newMessage("user", { text, files, unsent: true })));
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
}

function hush() {
  speaker.silence();
  stop();
  draw();
}

byId("composer").onsubmit = guarded(send);
byId("prompt").onkeydown = submitOnEnter;
byId("prompt").oninput = ({ target }) => {
  state.chat.draft.text = target.value;
  changed();
};
// The second click of a double click would stop what the first began.
byId("record").onclick = ({ detail }) => detail > 1 || (state.recording ? stopRecording() : startRecording());
byId("stop").onclick = ({ detail }) => detail > 1 || hush();
byId("talk").onclick = guarded(() => {
  checkSettings();
  talk();
});
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach(target.files);
  target.value = "";
};
document.onkeydown = onEscape(hush);
document.onpaste = (event) => {
  // Office programs copy a picture of the text along with the text.
  if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/rtf")) return;
  event.preventDefault();
  attach(event.clipboardData.files);
};
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.toggle("dragging", event.type === "dragover");
  if (event.type === "drop") attach(event.dataTransfer.files);
};
