// The conversation's settings: their fields, and what they add to a request.
import { NO_SETTINGS } from "./conversation.js";
import { byId, drawChildren, element } from "./dom.js";
import { capabilities, changed, state, stored } from "./state.js";
import * as store from "./store.js";

export const LABELS = { temperature: "Temperature", max_tokens: "Most tokens", tools: "Tools" };

let shown;  // the settings that the fields hold

export function drawSettings() {
  const { settings } = state.chat, voices = ["", ...capabilities().voices];
  drawChildren(byId("voice"), voices.map((value) => [value, () => element("option", { value }, value || "Silent")]));
  byId("voice").value = voices.includes(settings.voice) ? settings.voice : "";
  byId("length").max = state.model?.max_model_len ?? "";
  if (shown !== settings) Object.keys(NO_SETTINGS).forEach((name) => (byId(name).value = settings[name]));
  shown = settings;
}

function show(visible) {
  byId("settings").hidden = !visible;
  byId("toggle").ariaExpanded = visible;
}

// Throws if a field is wrong, and leads the user to it.
export function checkSettings() {
  const refuse = (id, message) => {
    show(true);
    byId(id).focus();
    throw new Error(message);
  };
  const range = ({ min, max }) => (max ? `from ${min} to ${max}` : `of at least ${min}`);
  for (const [id, rule] of [["temperature", "Temperature must be a number"], ["length", "Most tokens must be a whole number"]]) {
    if (!byId(id).validity.valid) refuse(id, `${rule} ${range(byId(id))}.`);
  }
  try {
    options();
  } catch (error) {
    refuse("tools", `The tools are not valid JSON: ${error.message}`);
  }
}

// A setting that this model has no use for is kept, but not sent.
export function options() {
  const { temperature, length, thinking, voice, tools } = state.chat.settings, offered = capabilities(), body = {};
  if (temperature) body.temperature = Number(temperature);
  if (length) body.max_tokens = Number(length);
  if (thinking && offered.reasoning) body.chat_template_kwargs = { thinking: thinking === "on" };
  if (offered.voices.includes(voice)) Object.assign(body, { modalities: ["text", "audio"], audio: { voice, format: "pcm16" } });
  if (tools.trim() && offered.tools) body.tools = JSON.parse(tools);
  return body;
}

byId("toggle").onclick = () => show(byId("settings").hidden);
byId("settings").oninput = ({ target }) => {
  state.chat.settings[target.id] = target.value;
  stored(store.saveSettings(state.chat.settings));
  changed();
};
