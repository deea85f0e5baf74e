// Asks for a reply, and writes it into the conversation as it arrives.
import { apiMessages, newChat, newMessage, titleOf, turnsOf } from "./conversation.js";
import * as server from "./server.js";
import { LABELS, options } from "./settings.js";
import { soundFile, speaker } from "./speaker.js";
import { capabilities, progressed, refreshModel, state, work } from "./state.js";

// Over less than this, a rate tells how the network bunched the chunks.
const RATE_TOKENS = 10, RATE_SECONDS = 0.25;

export async function requestFor(history) {
  const { messages, places } = await apiMessages(state.chat.settings.system.trim(), turnsOf(history, capabilities()));
  return { body: { model: state.model?.id, messages, ...options() }, places };
}

// Answers the first `count` messages, with `changes` to the last of them. A reply that stood there is replaced. If the
// conversation had gone on from there, it stays as it is, and a new one branches off.
export function answer(count, changes) {
  const { messages, settings, draft } = state.chat;
  if (messages.length > count + 1 || messages[count]?.role === "user") {
    const branch = { name: `${titleOf(state.chat)} (branch)`, ...structuredClone({ messages, draft }) };
    state.chat = { ...newChat(settings), ...branch };
  }
  // If the page is closed meanwhile, this ending is the one that was kept.
  const history = state.chat.messages.slice(0, count), reply = newMessage("assistant", { ending: "interrupted" });
  if (changes) Object.assign(history.at(-1), changes);
  state.chat.messages = [...history, reply];
  state.live = reply;
  speaker.silence();
  work((signal) => write(reply, history, signal));
}

async function write(reply, history, signal) {
  const sound = [];
  let request;
  try {
    await refreshModel(signal);
    request = await requestFor(history);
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
      if (audio?.data) sound.push(speaker.play(audio.data));
      if (usage?.completion_tokens) reply.figures = count(usage.completion_tokens);
      if (choice?.finish_reason === "length") ending = "cut off at the limit";
      progressed();
    }
    reply.ending = ending;
  } catch (error) {
    speaker.silence();
    reply.calls = [];  // one that was cut short cannot be answered
    reply.ending = signal.aborted ? "stopped" : "";
    if (!signal.aborted) reply.problem = blame(error, request?.places ?? []);
  }
  if (sound.length) reply.files.push(soundFile("Speech", sound));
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
