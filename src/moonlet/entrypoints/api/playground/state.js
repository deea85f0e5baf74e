// All that the page shows. Whatever changes it then calls `draw`, or `changed` if the conversation is to be kept too.
import { isEmpty, newChat, titleOf } from "./conversation.js";
import * as server from "./server.js";
import * as store from "./store.js";

export const state = {
  chat: newChat(),  // the open one
  summaries: [],
  models: [],  // the names of those that can chat
  model: null,  // the open conversation's
  works: new Map(),  // by conversation, open or not; `startWork` says what one holds
  edits: new Map(),  // by the id of a message that is being edited: { chatId, text, failed }
  renaming: null,  // the id of a conversation
  recording: null,
  note: "",
  problem: "",
  storageProblem: "",

  get work() {
    return this.works.get(this.chat);
  },
};

export const capabilities = (model = state.model) => model?.capabilities ?? { inputs: [], voices: [] };

export const shownMessages = () => state.work?.attempt ?? state.chat.messages;

export const painters = new Set();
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

// For what the user does. The notices are about the last such action, so each one replaces them.
export const guarded = (handler) => async (...values) => {
  Object.assign(state, { note: "", problem: "" });
  try {
    await handler(...values);
  } catch (error) {
    state.problem = error.message;
  }
  draw();
};

// A notice about a conversation that is not open names it.
export const about = (chat, notice) => (notice && chat !== state.chat ? `In “${titleOf(chat)}”: ${notice}` : notice);

// The page goes on working without storage, and says so.
export const stored = (promise) => promise.catch((error) => update({ storageProblem: error.message }));

export const refreshList = () => stored(store.list().then((summaries) => update({ summaries })));

const unsaved = new Set();  // conversations whose replies ended while they were not open, and could not be saved
export const held = () => [...new Set([state.chat, ...state.works.keys(), ...unsaved])];

// A conversation that this page holds may be newer than the stored one.
export const chatOf = async (id) => held().find((chat) => chat.id === id) ?? store.load(id);

const savedAt = new WeakMap();
let lastSave;

export function changed(chat = state.chat) {
  savedAt.set(chat, performance.now());
  if (chat !== state.chat) unsaved.add(chat);
  draw();
  lastSave = stored(store.save(chat).then((outcome) => {
    unsaved.delete(chat);
    if (outcome === "deleted") deletedElsewhere(chat);
    if (outcome === "forked") state.note = about(chat, "Another tab has changed this conversation, so it goes on here as a copy.");
    // That another conversation could be saved says nothing about the open one.
    if (chat === state.chat) update({ storageProblem: "" });
    return refreshList();
  }));
  return lastSave;
}

// A deletion may have made room for what could not be saved.
export function saveAgain() {
  const chats = state.storageProblem ? held() : [...unsaved];
  return Promise.all(chats.map((chat) => changed(chat)));
}

// What the user has typed here and not yet sent goes on in a new conversation.
export function deletedElsewhere(chat) {
  state.works.get(chat)?.controller.abort();
  if (chat !== state.chat) return;
  state.chat = { ...newChat(chat.settings), draft: chat.draft };
  state.note = `“${titleOf(chat)}” was deleted in another tab.`;
  changed();
}

// For a stream: drawn once a frame, and kept once a second.
export function progressed(chat) {
  if (performance.now() - savedAt.get(chat) > 1000) changed(chat);
  else frame ||= requestAnimationFrame(draw);
}

// Runs `task(work)`, which may write to the open conversation until it ends. A conversation has one at a time.
export function startWork(task, fields) {
  const { chat } = state, controller = new AbortController();
  const work = {
    chat,
    controller,
    signal: controller.signal,
    live: null,  // the reply that is being written
    attempt: null,  // messages that are shown instead of the conversation's, until they replace them or fail
    talking: false,
    status: "",
    ...fields,
  };
  work.done = Promise.resolve(work).then(task).catch((error) => (state.problem = about(chat, error.message))).then(() => {
    state.works.delete(chat);
    changed(chat);
  });
  state.works.set(chat, work);
  changed();
}

export async function stop(chat = state.chat) {
  const work = state.works.get(chat);
  work?.controller.abort();
  await work?.done;
}

// Whether the open conversation has changes that exist only on this page.
const hasUnsavedChanges = () => Boolean(state.storageProblem) && !isEmpty(state.chat);

export const wouldLoseWork = () => hasUnsavedChanges() || unsaved.size > 0 || state.edits.size > 0;

export const mayLeave = () =>
  !hasUnsavedChanges() || confirm("This conversation's latest changes could not be saved. Leave it, and lose them?");

// A reply goes on in the conversation that is left. A call ends, so that no microphone is on out of sight.
// With `discard`, the user has already agreed to lose the open conversation.
export async function open(chat, { discard = false } = {}) {
  if (state.work?.talking) await stop();
  await lastSave;
  if (!discard && !mayLeave()) return draw();
  update({ chat, renaming: null, problem: "", note: "" });
  // The next request reports a server that cannot be reached.
  if (state.models.length > 1) refreshModel(chat).catch(() => {});
}

// Resolves to the conversation's model. The server's models may have changed since it was last asked.
export async function refreshModel(chat, signal) {
  const models = await server.models(signal), wanted = chat.settings.model || state.model?.id;
  const listed = models.find(({ id }) => id === wanted) ?? models[0];
  if (!listed) throw new Error("This server has no model that can chat.");
  const model = listed.capabilities ? listed : await server.model(listed.id, signal);
  if (wanted !== (chat.settings.model || state.model?.id)) return refreshModel(chat, signal);  // another was picked meanwhile
  if (wanted && wanted !== model.id) {
    state.note = models.length > 1 ? `The server no longer has ${wanted}, so ${model.id} answers.` : `The server now runs ${model.id}.`;
  }
  if (chat.settings.model || models.length > 1) chat.settings.model = model.id;
  if (chat === state.chat) update({ model, models: models.map(({ id }) => id) });
  return model;
}
