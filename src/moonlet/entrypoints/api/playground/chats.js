// The list of conversations.
import { fromArchive, toArchive } from "./archive.js";
import { isEmpty, newChat } from "./conversation.js";
import { button, byId, drawChildren, element, form, onEscape } from "./dom.js";
import { changed, chatOf, deletedElsewhere, guarded, held, open, refreshList, saveAgain, state, stop, stored, update } from "./state.js";
import * as store from "./store.js";

const narrow = matchMedia("(width < 60rem)");  // where the list covers the conversation

export function drawChats() {
  drawChildren(byId("list"), state.summaries.map(({ id, title }) => (state.renaming === id
    ? [[id], () => renamer(id, title)]
    : [[id, title], () => row(id, title), (node) => (node.firstChild.ariaCurrent = id === state.chat.id)])));
}

function show(visible) {
  byId("chats").hidden = !visible;
  byId("menu").ariaExpanded = visible;
}

export function uncover() {
  if (narrow.matches) show(false);
}

async function enter(chat) {
  if (chat !== state.chat) await open(chat);
  uncover();
  byId("prompt").focus();
}

function row(id, title) {
  const rename = () => {
    update({ renaming: id });
    byId("list").querySelector("input").select();
  };
  const remove = async () => {
    if (!confirm(`Delete “${title}”?`)) return;
    await stop(await chatOf(id));
    for (const [key, edit] of state.edits) if (edit.chatId === id) state.edits.delete(key);
    if (id === state.chat.id) await open(newChat(state.chat.settings), { discard: true });
    await store.remove(id);
    await saveAgain();
    await refreshList();
  };
  return element("li", {},
    button(title, guarded(async () => enter((await chatOf(id)) ?? state.chat)), { className: "title", title }),
    button("✎", rename, { ariaLabel: `Rename ${title}`, title: "Rename" }),
    button("×", guarded(remove), { ariaLabel: `Delete ${title}`, title: "Delete" }));
}

function renamer(id, title) {
  const field = element("input", { value: title, ariaLabel: "The conversation's name" });
  const submit = guarded(async () => {
    const chat = await chatOf(id);
    state.renaming = null;
    await (chat ? changed(Object.assign(chat, { name: field.value.trim() })) : refreshList());
  });
  const onkeydown = onEscape(() => update({ renaming: null }));
  return element("li", { onkeydown }, form("row", submit, field, element("button", {}, "Save")));
}

// Those that the page holds are taken from there, where they are whole even if storage is full.
async function exportAll() {
  const listed = (await stored(store.list())) ?? [];
  const ids = new Set([...held(), ...listed].map(({ id }) => id));
  const chats = await Promise.all([...ids].map((id) => chatOf(id)));
  const href = URL.createObjectURL(await toArchive(chats.filter((chat) => chat && !isEmpty(chat))));
  element("a", { href, download: "moonlet-conversations.json" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

async function importAll(file) {
  const chats = (await fromArchive(file)).filter((chat) => !isEmpty(chat));
  let count = 0;
  try {
    for (const chat of chats.reverse()) await store.save(chat).then(() => count++);
  } finally {
    update({ note: `Imported ${count} of ${chats.length} from ${file.name}.` });
    await refreshList();
  }
}

// A tab follows another's changes to its conversation, unless either has work in hand. Then a save keeps both.
store.otherTabs.onmessage = async () => {
  await refreshList();
  const { chat } = state, summary = state.summaries.find(({ id }) => id === chat.id);
  if (!summary && (await stored(store.wasDeleted(chat.id)))) return deletedElsewhere(chat);
  if (!summary || summary.revision === chat.revision) return;
  const newer = await stored(store.load(chat.id));
  const drafting = ({ draft }) => draft.text || draft.files.length;
  const editing = state.renaming || chat.messages.some(({ id }) => state.edits.has(id));
  const busy = state.work || editing || state.storageProblem || drafting(chat);
  if (newer && state.chat === chat && !busy && !drafting(newer) && newer.messages.at(-1)?.ending !== "interrupted") update({ chat: newer });
};

show(!narrow.matches);
narrow.onchange = () => show(!narrow.matches);
byId("menu").onclick = () => show(byId("chats").hidden);
byId("clear").onclick = () => enter(newChat(state.chat.settings));
byId("export").onclick = guarded(exportAll);
byId("import").onclick = () => byId("archive").click();
byId("archive").onchange = guarded(async ({ target }) => {
  const [file] = target.files;
  target.value = "";
  if (file) await importAll(file);
});
