// Conversations as a JSON file. An import checks each field, refuses any that it would lose, and gives everything a new id.
import { NO_SETTINGS, filesOf, newChat, newMessage } from "./conversation.js";
import { KINDS, dataUrl, fromBase64, newFile } from "./files.js";

const FORMAT = "moonlet-conversations", VERSION = 1;

export async function toArchive(chats) {
  const pieces = [];  // one string might not hold them all
  for (const chat of chats) {
    const urls = new Map(await Promise.all(filesOf(chat).map(async (file) => [file.blob, await dataUrl(file)])));
    const { name, settings, messages, draft } = chat;
    pieces.push(pieces.length ? ",\n" : "", JSON.stringify({ name, settings, messages, draft }, (key, value) => urls.get(value) ?? value, 1));
  }
  return new Blob([`{"format": "${FORMAT}", "version": ${VERSION}, "conversations": [\n`, ...pieces, "\n]}\n"], { type: "application/json" });
}

export async function fromArchive(file) {
  try {
    const archive = JSON.parse(await readText(file));
    if (archive?.format !== FORMAT || !Number.isInteger(archive.version)) throw new Error("it is not an export of this page");
    if (archive.version > VERSION) throw new Error(`it has version ${archive.version}, and needs a newer moonlet`);
    return fields({ conversations: listOf(chat) }, ["format", "version"])(archive, "").conversations;
  } catch (error) {
    throw new Error(`${file.name} was not imported: ${error instanceof SyntaxError ? "it is not valid JSON" : error.message}.`);
  }
}

// Unlike `file.text()`, a reader follows a byte-order mark to UTF-16.
const readText = (file) => new Promise((resolve, reject) => {
  const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
  reader.readAsText(file);
});

// Each reader takes a value, which may be absent, and its place in the file.
const reader = (absent, holds, what) => (value, where) => {
  if (!holds(value ?? absent)) throw new Error(`${where} must be ${what}`);
  return value ?? absent;
};
const text = reader("", (value) => typeof value === "string", "text");
const flag = reader(false, (value) => typeof value === "boolean", "true or false");
const list = reader([], Array.isArray, "a list");
const object = reader({}, (value) => typeof value === "object" && !Array.isArray(value), "an object");
const oneOf = (...names) => reader("", (value) => names.includes(value), `one of ${names.join(", ")}`);
const listOf = (read) => (value, where) => list(value, where).map((item, index) => read(item, `${where}[${index}]`));
const fields = (shape, unread = ["id"]) => (value, where) => {
  const given = object(value, where), place = (key) => (where ? `${where}.${key}` : key);
  const unknown = Object.keys(given).find((key) => !Object.hasOwn(shape, key) && !unread.includes(key));
  if (unknown !== undefined) throw new Error(`${place(unknown)} is not one of the fields there, which are ${Object.keys(shape).join(", ")}`);
  return Object.fromEntries(Object.entries(shape).map(([key, read]) => [key, read(given[key], place(key))]));
};

function file(value, where) {
  const { name, kind, blob } = fields({ name: text, kind: oneOf(...Object.keys(KINDS)), blob: text }, ["id", "problem"])(value, where);
  try {
    const [start, type] = /^data:([^,]*);base64,/.exec(blob);
    return newFile(name, kind, [fromBase64(blob.slice(start.length))], type);
  } catch {
    throw new Error(`${where}.blob must be a data URL in base64`);
  }
}

function message(value, where) {
  const call = fields({ id: text, name: text, arguments: text, result: text, sent: flag });
  const given = fields({
    role: oneOf("user", "assistant"), text, files: listOf(file), unsent: flag, transcript: text,
    reasoning: text, calls: listOf(call), figures: text, ending: text, problem: text,
  })(value, where);
  return newMessage(given.role, given);
}

function chat(value, where) {
  const settings = fields(Object.fromEntries(Object.keys(NO_SETTINGS).map((name) => [name, text])));
  const draft = fields({ text, files: listOf(file) });
  return { ...newChat(), ...fields({ name: text, settings, messages: listOf(message), draft })(value, where) };
}
