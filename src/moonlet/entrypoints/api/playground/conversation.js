// The account of a conversation. The page, the requests, what is stored and what is exported all derive from it.
import { dataUrl, newId } from "./files.js";

// As they are typed. An empty one is left to the server.
export const NO_SETTINGS = { system: "", temperature: "", length: "", thinking: "", voice: "", tools: "", model: "" };

export const newChat = (settings) => ({
  id: newId(),
  name: "",
  settings: { ...NO_SETTINGS, ...settings },
  messages: [],
  draft: { text: "", files: [] },
});

export const newMessage = (role, fields) => ({
  id: newId(),
  role,  // "user" or "assistant"
  text: "",
  files: [],
  unsent: false,  // the server has not taken it, so later requests leave it out
  transcript: "",  // of a spoken turn
  reasoning: "",
  calls: [],  // each { id, name, arguments, result, sent }
  figures: "",
  ending: "",  // why a reply is not whole
  problem: "",
  ...fields,
});

export const hasAnswer = (message) => Boolean(message.text.trim() || message.calls.length || message.files.length);

export const hasContent = (message) => Boolean(message && (hasAnswer(message) || message.reasoning || message.transcript));

// A new conversation with the settings and the draft of `chat`, which shares no object with it.
export const branchOf = (chat, messages) => ({
  ...newChat(chat.settings),
  name: `${titleOf(chat)} (branch)`,
  ...structuredClone({ messages, draft: chat.draft }),
});

export const filesOf = (chat) => [...chat.messages, chat.draft].flatMap((holder) => holder.files);

export const isEmpty = (chat) => !chat.messages.length && !chat.draft.text && !chat.draft.files.length;

export function titleOf(chat) {
  const first = chat.messages[0] ?? chat.draft;
  return chat.name || (first.text.trim() || first.transcript || first.files[0]?.name || "New chat").slice(0, 80);
}

// What a model with these capabilities is told of some messages. The last is the one to answer, sent before or not.
export function turnsOf(messages, { inputs, tools }) {
  return messages.flatMap((message) => {
    const last = message === messages.at(-1);
    const files = message.role === "user" ? message.files.filter((file) => inputs.includes(file.kind)) : [];
    const calls = tools ? message.calls.filter((call) => call.sent || (last && call.result)) : [];
    const text = message.text || (files.length ? "" : message.transcript);
    const told = (last || !message.unsent) && (text || files.length || calls.length || message.reasoning);
    return told ? [{ ...message, text, files, calls }] : [];
  });
}

// The messages of a chat completion, and the file that is at each place in them, named as the server's errors name it.
export async function apiMessages(system, turns) {
  const messages = system ? [{ role: "system", content: system }] : [], places = new Map();
  for (const { role, text, files, reasoning, calls } of turns) {
    files.forEach((file, index) => places.set(`messages[${messages.length}].content[${index}]`, file));
    const parts = [...(await Promise.all(files.map(filePart))), ...(text.trim() ? [{ type: "text", text }] : [])];
    const message = { role, content: files.length ? parts : text };
    if (reasoning) message.reasoning = reasoning;
    if (calls.length) message.tool_calls = calls.map(toolCall);
    messages.push(message, ...calls.map((call) => ({ role: "tool", tool_call_id: call.id, content: call.result })));
  }
  return { messages, places };
}

const toolCall = (call) => ({ id: call.id, type: "function", function: { name: call.name, arguments: call.arguments } });

async function filePart(file) {
  const url = await dataUrl(file), type = `${file.kind}_url`;
  return file.kind === "pdf" ? { type: "file", file: { file_data: url } } : { type, [type]: { url } };
}
