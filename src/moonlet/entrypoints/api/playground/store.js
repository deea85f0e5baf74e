// Conversations in the browser's database. A save is one transaction, so one that fails leaves all as it was.
import { filesOf, isEmpty, titleOf } from "./conversation.js";
import { newId } from "./files.js";
import { openDB } from "./vendor/idb/index.js";

const VERSION = 1;
// The list is read often and files are large, so each stands apart from the text. A file's key is [chat, file].
const STORES = ["summaries", "chats", "files", "settings"];
const filesKeys = (id) => IDBKeyRange.bound([id], [id, []]);
// A deletion leaves this key among the settings, so that a tab which still holds the chat does not bring it back.
const deletionKey = (id) => ["deleted", id];

export const otherTabs = new BroadcastChannel("moonlet");

let database, queue = Promise.resolve();
const waiting = new Map();  // saves that have not begun, by chat

// Runs `work` on the stores, after all that was asked for earlier.
function transact(mode, work) {
  const result = queue.then(async () => {
    database ??= await openDB("moonlet", VERSION, {
      upgrade: (created) => STORES.forEach((name) => created.createObjectStore(name)),
      blocking: () => database.close(),
    });
    const transaction = database.transaction(STORES, mode);
    const stores = Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)]));
    const [value] = await Promise.all([work(stores), transaction.done]).catch((error) => Promise.reject(transaction.error ?? error));
    if (mode === "readwrite") otherTabs.postMessage("changed");
    return value;
  }).catch((error) => Promise.reject(new Error(inWords(error))));
  queue = result.catch(() => {});
  return result;
}

function inWords({ name, message }) {
  if (name === "VersionError") return "A newer moonlet has kept conversations in this browser, so this one can keep none.";
  if (name !== "QuotaExceededError") return `The browser cannot keep conversations: ${message}`;
  return "The browser's storage is full, so the latest changes are not kept. Export them, or delete a conversation.";
}

export const list = () => transact("readonly", async ({ summaries }) => (await summaries.getAll()).sort((a, b) => b.updated - a.updated));

export const load = (id) => transact("readonly", async ({ summaries, chats, files }) => {
  const chat = await chats.get(id);
  if (!chat) return null;
  await Promise.all(filesOf(chat).map(async (file) => (file.blob = await files.get([id, file.id]))));
  return { ...chat, revision: (await summaries.get(id)).revision };
});

// If another tab has saved the chat since this one read it, it gets a new id, and both are kept.
// Resolves to "saved", "forked" or "deleted".
export function save(chat) {
  if (waiting.has(chat)) return waiting.get(chat);
  const revision = newId();
  const saved = transact("readwrite", async (stores) => {
    if (await stores.settings.get(deletionKey(chat.id))) return "deleted";
    const stored = await stores.summaries.get(chat.id), forked = Boolean(stored) && stored.revision !== chat.revision;
    if (forked) Object.assign(chat, { id: newId(), name: `${titleOf(chat)} (copy)` });
    const kept = await stores.files.getAllKeys(filesKeys(chat.id));
    waiting.delete(chat);
    await (isEmpty(chat) ? erase(stores, chat.id) : write(stores, chat, revision, kept.map(([, file]) => file)));
    return forked ? "forked" : "saved";
  }).then((outcome) => {
    chat.revision = revision;
    return outcome;
  }).finally(() => waiting.get(chat) === saved && waiting.delete(chat));
  waiting.set(chat, saved);
  return saved;
}

function write({ summaries, chats, files }, chat, revision, kept) {
  const { id } = chat, held = filesOf(chat);
  return Promise.all([
    summaries.put({ id, title: titleOf(chat), updated: Date.now(), revision }, id),
    chats.put(JSON.parse(JSON.stringify(chat, (key, value) => (key === "blob" ? undefined : value))), id),
    ...held.filter((file) => !kept.includes(file.id)).map((file) => files.put(file.blob, [id, file.id])),
    ...kept.filter((key) => !held.some((file) => file.id === key)).map((key) => files.delete([id, key])),
  ]);
}

const erase = ({ summaries, chats, files }, id) => Promise.all([summaries.delete(id), chats.delete(id), files.delete(filesKeys(id))]);

export const remove = (id) => transact("readwrite", (stores) => Promise.all([erase(stores, id), stores.settings.put(true, deletionKey(id))]));

export const wasDeleted = (id) => transact("readonly", ({ settings }) => settings.get(deletionKey(id)));

// Those with which a new conversation starts.
export const latestSettings = () => transact("readonly", ({ settings }) => settings.get("latest"));
export const saveSettings = (latest) => transact("readwrite", ({ settings }) => settings.put(latest, "latest"));
