// The conversation's settings: their fields, and what they add to a request.
import { uncover } from "./chats.js";
import { byId, drawChildren, element } from "./dom.js";
import { capabilities, changed, guarded, refreshModel, state, stored } from "./state.js";
import * as store from "./store.js";

export const LABELS = { temperature: "Temperature", max_tokens: "Most tokens", tools: "Tools" };
export const SILENT = "(silent)";
const VOICE_LABELS = { "": "Only in calls", [SILENT]: "Silent" };

let shown;  // the settings that the fields hold

function drawOptions(select, values, labels = {}) {
  drawChildren(select, values.map((value) => [value, () => element("option", { value }, labels[value] ?? value)]));
}

export function drawSettings() {
  const { settings } = state.chat, voices = ["", SILENT, ...capabilities().voices];
  if (shown !== settings) byId("settings").querySelectorAll("[id]").forEach((field) => (field.value = settings[field.id]));
  shown = settings;
  drawOptions(byId("voice"), voices, VOICE_LABELS);
  byId("voice").value = voices.includes(settings.voice) ? settings.voice : "";
  byId("length").max = state.model?.max_model_len ?? "";

  const hasChoice = state.models.length > 1;
  drawOptions(byId("picker"), state.models);
  Object.assign(byId("picker"), { value: settings.model || state.model?.id, hidden: !hasChoice, disabled: Boolean(state.work) });
  byId("model").hidden = hasChoice;
}

function show(visible) {
  byId("settings").hidden = !visible;
  byId("toggle").ariaExpanded = visible;
  if (visible) uncover();
}

// The first field that is wrong, as { id, message }.
export function wrongSetting() {
  const range = ({ min, max }) => (max ? `from ${min} to ${max}` : `of at least ${min}`);
  for (const [id, rule] of [["temperature", "Temperature must be a number"], ["length", "Most tokens must be a whole number"]]) {
    if (!byId(id).validity.valid) return { id, message: `${rule} ${range(byId(id))}.` };
  }
  try {
    options(state.chat.settings, state.model);
  } catch (error) {
    return { id: "tools", message: `The tools are not valid JSON: ${error.message}` };
  }
}

// Throws if a field is wrong, and leads the user to it.
export function checkSettings() {
  const wrong = wrongSetting();
  if (!wrong) return;
  show(true);
  byId(wrong.id).focus();
  throw new Error(wrong.message);
}

// A setting that this model has no use for is kept, but not sent.
export function options({ temperature, length, thinking, voice, tools }, model) {
  const offered = capabilities(model), body = {};
  if (temperature) body.temperature = Number(temperature);
  if (length) body.max_tokens = Number(length);
  if (thinking && offered.reasoning) body.chat_template_kwargs = { thinking: thinking === "on" };
  if (offered.voices.includes(voice)) Object.assign(body, { modalities: ["text", "audio"], audio: { voice, format: "pcm16" } });
  if (tools.trim() && offered.tools) body.tools = JSON.parse(tools);
  return body;
}

function set(name, value) {
  state.chat.settings[name] = value;
  stored(store.saveSettings(state.chat.settings));
  changed();
}

byId("toggle").onclick = () => show(byId("settings").hidden);
// A call takes each change at once, so nothing else would tell of a wrong one.
byId("settings").oninput = guarded(({ target }) => {
  set(target.id, target.value);
  const wrong = state.work?.talking && wrongSetting();
  if (wrong) throw new Error(wrong.message);
});
byId("picker").onchange = guarded(({ target }) => {
  set("model", target.value);
  return refreshModel(state.chat);
});
