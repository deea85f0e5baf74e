// Asks for a reply, and writes it into the conversation as it arrives.
import { apiMessages, branchOf, hasAnswer, hasContent, newMessage, turnsOf } from "./conversation.js";
import { newId } from "./files.js";
import * as server from "./server.js";
import { LABELS, options } from "./settings.js";
import { soundFile, speaker } from "./speaker.js";
import { about, capabilities, changed, draw, mayLeave, progressed, refreshModel, startWork, state } from "./state.js";

// Over less than this, a rate tells how the network bunched the chunks.
const RATE_TOKENS = 10, RATE_SECONDS = 0.25;

export async function requestFor({ settings }, model, history) {
  const { messages, places } = await apiMessages(settings.system.trim(), turnsOf(history, capabilities(model)));
  return { body: { model: model?.id, messages, ...options(settings, model) }, places };
}

// Answers the first `count` messages, with `changes` to the last of them.
export function answer(count, changes) {
  const { messages } = state.chat;
  const branches = messages.length > count + 1 || messages[count]?.role === "user";
  if (branches && !mayLeave()) return;
  const history = messages.slice(0, count);
  // If the page is closed during the reply, this ending is the one that was saved.
  const reply = newMessage("assistant", { ending: "interrupted" });
  speaker.silence();
  if (changes || branches || hasContent(messages[count])) {
    startWork((work) => attempt(work, history, { changes, branches }), { live: reply });
  } else {
    state.chat.messages = [...history, reply];
    startWork((work) => write(work, history), { live: reply });
  }
}

// The new exchange is only shown while it is written. The conversation changes once the reply is whole, so a failure,
// a stop or a closed tab leaves it as it was. If it had gone on from there, a copy of it takes the new exchange.
async function attempt(work, history, { changes, branches }) {
  const { chat, live: reply } = work, asked = history.at(-1);
  if (changes) history = [...history.slice(0, -1), { ...asked, ...changes, id: newId() }];
  const messages = [...history, reply];
  work.attempt = messages;
  draw();
  const finished = await write(work, history);
  if (!finished || !hasAnswer(reply)) {
    state.problem = reply.problem;
    state.note = about(chat, `The new reply ${finished ? "had no answer" : "was not finished"}, so nothing was replaced.`);
    if (changes) state.edits.get(asked.id).failed = true;
    return;
  }
  if (changes) state.edits.delete(asked.id);
  if (!branches) return void (chat.messages = messages);
  const branch = branchOf(chat, messages);
  if (chat === state.chat) state.chat = branch;
  work.done.then(() => changed(branch));  // last, so that it comes first in the list
}

// Resolves to whether the reply came to its end.
async function write({ chat, live: reply, signal }, history) {
  const sound = [];
  let request;
  let finished = false;
  try {
    request = await requestFor(chat, await refreshModel(chat, signal), history);
    request.places.forEach((file) => delete file.problem);
    const count = meter(), asked = history.at(-1);
    let ending = "";
    for await (const { choices: [choice], usage } of server.chunks(request.body, signal)) {
      if (asked) markSent(asked);
      const { content = "", reasoning = "", tool_calls: calls = [], audio } = choice?.delta ?? {};
      reply.text += content;
      reply.reasoning += reasoning;
      for (const { index, id, function: piece } of calls) {
        reply.calls[index] ??= { id, name: piece.name, arguments: "", result: "", sent: false };
        reply.calls[index].arguments += piece.arguments;
      }
      if (audio?.data) sound.push(speaker.play(reply, audio.data));
      if (usage?.completion_tokens) reply.figures = count(usage.completion_tokens);
      if (choice?.finish_reason === "length") ending = "cut off at the limit";
      progressed(chat);
    }
    reply.ending = ending;
    finished = true;
  } catch (error) {
    if (chat === state.chat) speaker.silence();
    reply.calls = [];  // one that was cut short cannot be answered
    reply.ending = signal.aborted ? "stopped" : "";
    if (!signal.aborted) reply.problem = blame(error, request?.places ?? []);
  }
  if (sound.length) reply.files.push(soundFile("Speech", sound));
  return finished;
}

function markSent(message) {
  message.unsent = false;
  message.calls.forEach((call) => (call.sent = Boolean(call.result)));
}

// The server names a place in the request; the user knows a file or a field. Marks the file, if it was one.
function blame({ message, param }, places) {
  const cause = message.replace(`${param}: `, "");
  const [, file] = [...places].find(([place]) => param?.startsWith(place)) ?? [];
  if (file) file.problem = cause;
  const name = file?.name ?? LABELS[param];
  return name ? `${name}: ${cause}` : param === "messages" ? cause : message;
}

// Gives a function from the tokens so far to a line of figures.
function meter() {
  const now = () => performance.now() / 1000, asked = now();
  let first, latest;
  return (tokens) => {
    if (tokens !== latest?.tokens) latest = { tokens, time: now() };
    first ??= latest;
    const more = tokens - first.tokens, seconds = latest.time - first.time;
    return [
      tokens === 1 ? "1 token" : `${tokens} tokens`,
      more >= RATE_TOKENS && seconds >= RATE_SECONDS && `${(more / seconds).toFixed(1)} tokens a second`,
      `first after ${(first.time - asked).toFixed(2)} s`,
    ].filter(Boolean).join(" · ");
  };
}
