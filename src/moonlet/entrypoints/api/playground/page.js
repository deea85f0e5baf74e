// Starts the page, and draws it from the state.
import { drawChats } from "./chats.js";
import { drawComposer, kinds, kindsInWords } from "./composer.js";
import { isEmpty, newChat } from "./conversation.js";
import { byId, setText } from "./dom.js";
import { drawLog } from "./log.js";
import { drawSettings } from "./settings.js";
import { speaker } from "./speaker.js";
import { capabilities, chatOf, open, painters, refreshList, refreshModel, state, stored, update, wouldLoseWork } from "./state.js";
import * as store from "./store.js";

const RETRY_MS = 2000, RETRYING = "Trying again…";

function drawFrame() {
  const { inputs, voices, reasoning, tools } = capabilities(), name = state.model?.id ?? "";
  // Browsers offer a microphone only on localhost and over HTTPS.
  const microphone = inputs.includes("audio") && navigator.mediaDevices;
  const offered = { reasoning, tools, microphone, speech: voices.length, files: kinds().length };
  for (const control of document.querySelectorAll("[data-needs]")) control.hidden = !offered[control.dataset.needs];
  setText(byId("model"), (byId("model").title = name));
  setText(byId("welcome"), name && (kinds().length ? `Type a message, or drop in ${kindsInWords("disjunction")}.` : "Type a message."));
  setText(byId("note"), [state.note, state.work?.status].filter(Boolean).join(" "));
  setText(byId("problem"), [state.problem, state.storageProblem].filter(Boolean).join(" "));
  // The address names the conversation, so that a reload finds it.
  const hash = isEmpty(state.chat) ? "" : `#${state.chat.id}`;
  if (location.hash !== hash) history.replaceState(null, "", hash || location.pathname + location.search);
}

function drawPage() {
  const focused = document.activeElement;
  speaker.follow(state.work?.live);
  [drawFrame, drawChats, drawSettings, drawLog, drawComposer].forEach((paint) => paint());
  // A keyboard's user is not left nowhere when a control goes. On a touch screen this would raise the keyboard.
  if ((!focused.isConnected || focused.hidden || focused.disabled) && !matchMedia("(pointer: coarse)").matches) byId("prompt").focus();
}

async function addressed() {
  return (await stored(chatOf(location.hash.slice(1)))) ?? newChat(await stored(store.latestSettings()));
}

async function connect() {
  try {
    await refreshModel(state.chat);
    if (state.note.endsWith(RETRYING)) update({ note: "" });
  } catch (error) {
    update({ note: `${error.message} ${RETRYING}` });
    setTimeout(connect, RETRY_MS);
  }
}

state.chat = await addressed();
state.chat.draft.text ||= byId("prompt").value;  // typed while the page was loading
painters.add(drawPage);
refreshList();
connect();
onhashchange = async () => open(await addressed());
onbeforeunload = (event) => {
  if (wouldLoseWork()) event.preventDefault();
};
