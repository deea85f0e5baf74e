// The conversation, and the controls around it.
import { PICKER_TYPES, kindOf, part, preview, record } from "./attachments.js";
import { byId, element } from "./dom.js";
import { Reply } from "./reply.js";
import * as server from "./server.js";

const NAMES = { image: "images", video: "videos", audio: "audio", pdf: "PDFs" };

let model, kinds = [], messages = [], attached = [], running = null, reply = null, stopRecording = null;

function complain(message) {
  byId("problem").textContent = message;
  byId("problem").hidden = !message;
}

// Errors in a handler are shown above the composer.
const guarded = (handler) => (...values) => handler(...values).catch((error) => complain(error.message));

const listed = (type) => new Intl.ListFormat("en", { type }).format(kinds.map((kind) => NAMES[kind]));

async function open() {
  model = await server.model();
  const { inputs, voices, reasoning, tools } = model.capabilities;
  kinds = inputs.filter((kind) => kind in NAMES);
  // Browsers offer a microphone only on localhost and over HTTPS.
  const microphone = kinds.includes("audio") && navigator.mediaDevices;
  const offered = { reasoning, tools, microphone, speech: voices.length, files: kinds.length };
  for (const control of document.querySelectorAll("[data-needs]")) control.hidden = !offered[control.dataset.needs];
  byId("voice").append(...voices.map((voice) => element("option", {}, voice)));
  byId("files").accept = kinds.map((kind) => PICKER_TYPES[kind]).join(",");
  byId("model").textContent = byId("model").title = model.id;
  byId("welcome").textContent = kinds.length ? `Type a message, or drop in ${listed("disjunction")}.` : "Type a message.";
  byId("send").disabled = false;
}

function attach(files) {
  const refused = [...files].filter((file) => !kinds.includes(kindOf(file)));
  const takes = kinds.length ? listed("conjunction") : "only text";
  complain(refused.length ? `${refused[0].name} was left out: this model takes ${takes}.` : "");
  showAttached([...attached, ...[...files].filter((file) => !refused.includes(file))]);
}

function showAttached(files) {
  attached = files;
  byId("attachments").replaceChildren(...files.map((file) => {
    const onclick = () => showAttached(attached.filter((other) => other !== file));
    return element("button", { type: "button", title: "Remove", onclick }, `× ${file.name}`);
  }));
}

async function toggleRecording() {
  const stop = stopRecording;
  stopRecording = stop ? null : await record();
  byId("record").textContent = stop ? "Record" : "Stop recording";
  byId("record").ariaPressed = !stop;
  if (stop) attach([await stop()]);
}

function options() {
  const value = (id) => byId(id).value.trim();
  const body = { model: model.id };
  if (value("temperature")) body.temperature = Number(value("temperature"));
  if (value("length")) body.max_tokens = Number(value("length"));
  if (value("thinking")) body.chat_template_kwargs = { thinking: value("thinking") === "on" };
  if (value("voice")) Object.assign(body, { modalities: ["text", "audio"], audio: { voice: value("voice"), format: "wav" } });
  try {
    if (value("tools")) body.tools = JSON.parse(value("tools"));
  } catch (error) {
    throw new Error(`The tools are not valid JSON: ${error.message}`);
  }
  return body;
}

async function send(event) {
  event.preventDefault();
  if (stopRecording) await toggleRecording();
  const text = byId("prompt").value, files = attached, history = messages;
  if (running || !model || !(text.trim() || files.length)) return;
  const node = element("article", { className: "user" }, ...files.map(preview), text);
  byId("prompt").value = "";
  showAttached([]);
  byId("log").append(node);
  const content = async () => [...(await Promise.all(files.map(part))), ...(text.trim() ? [{ type: "text", text }] : [])];
  try {
    await answer(async () => [{ role: "user", content: files.length ? await content() : text }]);
  } catch (error) {  // a message that was refused goes back to the composer
    if (history !== messages) return;
    node.remove();
    byId("prompt").value ||= text;
    showAttached([...files, ...attached]);
    throw error;
  }
}

// Sends the conversation with some new messages. They join it once the server has taken them.
async function answer(newMessages) {
  const body = options(), system = byId("system").value.trim(), history = messages;
  complain("");
  document.querySelectorAll(".result").forEach((form) => form.remove());
  reply?.speaker?.silence();
  const own = (reply = new Reply(body.audio));
  byId("log").append(own.node);
  own.node.scrollIntoView();
  setRunning(new AbortController());
  let added, begun = false;
  try {
    added = await newMessages();
    body.messages = [...(system ? [{ role: "system", content: system }] : []), ...history, ...added];
    for await (const chunk of server.chunks(body, running.signal)) {
      begun = true;
      own.add(chunk);
    }
    own.end();
  } catch (error) {
    const stopped = error.name === "AbortError";
    if (!begun && !stopped) {
      own.node.remove();
      throw error;
    }
    own.end(stopped ? "stopped" : "failed");
    if (!stopped) complain(error.message);
  } finally {
    setRunning(null);
  }
  history.push(...added, own.message);
  if (own.calls.length) own.results().then(guarded((results) => answer(async () => results)));
}

function setRunning(controller) {
  running = controller;
  byId("stop").hidden = !running;
  byId("send").hidden = Boolean(running);
}

byId("composer").onsubmit = guarded(send);
byId("record").onclick = guarded(toggleRecording);
byId("stop").onclick = () => running?.abort();
byId("attach").onclick = () => byId("files").click();
byId("toggle").onclick = () => (byId("toggle").ariaExpanded = !(byId("settings").hidden = !byId("settings").hidden));
byId("files").onchange = ({ target }) => {
  attach(target.files);
  target.value = "";
};
byId("clear").onclick = () => {
  running?.abort();
  reply?.speaker?.silence();
  messages = [];
  byId("log").replaceChildren();
  complain("");
};
byId("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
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

// The view follows a growing reply, unless the reader has scrolled up.
let lastHeight = 0;
new ResizeObserver(() => {
  const view = byId("scroller");
  if (view.scrollTop + view.clientHeight > lastHeight - 60) view.scrollTop = view.scrollHeight;
  lastHeight = view.scrollHeight;
}).observe(byId("log"));

guarded(open)();
