// All that the page shows. Whatever changes it then calls `draw`, or `changed` if the conversation is to be kept too.
import { isEmpty, newChat } from "./conversation.js";
import * as server from "./server.js";
import * as store from "./store.js";

export const state = {
  chat: newChat(),
  summaries: [],
  model: null,
  work: null,  // a reply or a spoken exchange: { controller, done, status, talking }
  live: null,  // the reply that is being written
  attempt: null,  // messages that are shown instead of the conversation's, until they replace them or fail
  editing: null,  // the id of a message or of a conversation
  unsentEdit: null,  // the text of the message that is being edited, after it could not be sent
  recording: null,
  note: "",
  problem: "",
  storageProblem: "",
};

export const capabilities = () => state.model?.capabilities ?? { inputs: [], voices: [] };

export const shownMessages = () => state.attempt ?? state.chat.messages;

export const painters = [];
let frame = 0;

export function draw() {
  cancelAnimationFrame(frame);
  frame = 0;
  painters.forEach((paint) => paint());
}

export function update(fields) {
  Object.assign(state, fields);
  draw();
}

// Errors in a handler are shown above the composer.
export const guarded = (handler) => async (...values) => {
  try {
    await handler(...values);
  } catch (error) {
    update({ problem: error.message });
  }
};

// The page goes on working without storage, and says so.
export const stored = (promise) => promise.catch((error) => update({ storageProblem: error.message }));

export const refreshList = () => stored(store.list().then((summaries) => update({ summaries })));

let savedAt = 0;
let lastSave;

export function changed(chat = state.chat) {
  savedAt = performance.now();
  draw();
  lastSave = stored(store.save(chat).then((forked) => {
    if (forked) state.note = "Another tab has changed this conversation, so it goes on here as a copy.";
    // That another conversation could be saved says nothing about the open one.
    if (chat === state.chat) update({ storageProblem: "" });
    return refreshList();
  }));
  return lastSave;
}

// For a stream: drawn once a frame, and kept once a second.
export function progressed() {
  if (performance.now() - savedAt > 1000) changed();
  else frame ||= requestAnimationFrame(draw);
}

// Runs `task(signal)`, which may write to the conversation until it ends. There is one at a time.
export function work(task, fields) {
  const controller = new AbortController();
  const done = Promise.resolve(controller.signal).then(guarded(task)).then(() => {
    Object.assign(state, { work: null, live: null, attempt: null });
    changed();
  });
  Object.assign(state, { work: { controller, done, ...fields }, editing: null, problem: "", note: "" });
  changed();
}

export async function stop() {
  state.work?.controller.abort();
  await state.work?.done;
}

// Whether the open conversation has changes that exist only on this page.
export const hasUnsavedChanges = () => Boolean(state.storageProblem) && !isEmpty(state.chat);

export const mayLeave = () =>
  !hasUnsavedChanges() || confirm("This conversation's latest changes could not be saved. Leave it, and lose them?");

// With `discard`, the user has already agreed to lose the open conversation.
export async function open(chat, { discard = false } = {}) {
  await stop();
  await lastSave;
  if (!discard && !mayLeave()) return draw();
  update({ chat, editing: null, problem: "", note: "" });
}

// The server may have been restarted with another model since it was last asked.
export async function refreshModel(signal) {
  const model = await server.model(signal);
  if (state.model && state.model.id !== model.id) state.note = `The server now runs ${model.id}.`;
  update({ model });
}
