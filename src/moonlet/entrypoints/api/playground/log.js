// Draws the conversation's messages, with what can be done to each.
import { button, byId, copyButton, drawChildren, element, form, onEscape, setText } from "./dom.js";
import { preview, releasePreviews } from "./files.js";
import { drawMarkdown } from "./markdown.js";
import { answer, requestFor } from "./reply.js";
import { checkSettings } from "./settings.js";
import { asCurl, asPython } from "./snippets.js";
import { capabilities, changed, draw, guarded, shownMessages, state } from "./state.js";

let shown;  // the conversation whose messages the handlers hold
let lastHeight = 0;

export function drawLog() {
  if (shown !== state.chat) {
    shown = state.chat;
    byId("log").replaceChildren();
    releasePreviews();
    lastHeight = 0;
  }
  byId("log").ariaBusy = Boolean(state.work?.live);
  drawChildren(byId("log"), shownMessages().map((message) => [
    message.id,
    () => element("article", { className: message.role, ariaLabel: message.role === "user" ? "You" : "The model" }),
    (node) => drawChildren(node, partsOf(message)),
  ]));
}

const placeOf = (message) => shownMessages().indexOf(message);

const askAgain = guarded((count, changes) => {
  checkSettings();
  answer(count, changes);
});

function partsOf(message) {
  const { role, text, transcript, reasoning, calls, problem } = message;
  const live = message === state.work?.live, busy = Boolean(state.work), edit = state.edits.get(message.id);
  const thinking = live && !text && !calls.length, files = message.files.map((file) => filePart(message, file));
  const status = statusOf(message, live), line = (className, properties) => () => element("p", { className, ...properties });
  return [
    ...(role === "user" ? files : []),
    reasoning && [["reasoning", thinking], () => fold(thinking), (node) => setText(node.lastChild, reasoning)],
    // After an edit that could not be sent, the text that was kept shows above it.
    (!edit || edit.failed) && text && (role === "user"
      ? ["text", line("text"), (node) => setText(node, text)]
      : ["answer", () => element("div", { className: "answer" }), (node) => drawMarkdown(node, text)]),
    edit && ["editor", () => editor(message, edit), (node) => (node.querySelector(".primary").disabled = busy)],
    transcript && ["transcript", line("transcript"), (node) => setText(node, transcript)],
    ...calls.map((call, index) => [[index, call.arguments, call.sent, busy], () => callCard(message, call, busy)]),
    ...(role === "user" ? [] : files),
    problem && ["problem", line("failure", { role: "alert" }), (node) => setText(node, problem)],
    status && ["figures", line("figures"), (node) => setText(node, status)],
    !live && !edit && [["actions", busy, Boolean(text || transcript)], () => actions(message, busy)],
  ];
}

function statusOf(message, live) {
  if (live) return message.figures || (message.text ? "" : "Reading…");
  if (message.unsent && shownMessages()[placeOf(message) + 1] !== state.work?.live) return "Not sent, and left out of later requests";
  return [message.figures, message.ending].filter(Boolean).join(" · ");
}

const fold = (open) => element("details", { className: "reasoning", open }, element("summary", {}, open ? "Thinking…" : "Thoughts"), element("div"));

function filePart(message, file) {
  const unread = state.model && message.role === "user" && !capabilities().inputs.includes(file.kind);
  const mark = unread ? "left out, since this model cannot take it" : file.problem;
  const remove = () => {
    message.files = message.files.filter((other) => other !== file);
    changed();
  };
  const caption = () => element("figcaption", {}, element("span"), button("×", remove, { ariaLabel: `Remove ${file.name}`, title: "Remove" }));
  return [file.id, () => element("figure", {}, preview(file), caption()), (node) => {
    node.classList.toggle("marked", Boolean(mark));
    setText(node.lastChild.firstChild, mark ? `${file.name}: ${mark}` : file.name);
  }];
}

function actions(message, disabled) {
  const remove = () => {
    state.chat.messages.splice(placeOf(message), 1);
    changed();
  };
  const edit = ({ target }) => {
    const article = target.closest("article");
    state.edits.set(message.id, { chatId: state.chat.id, text: message.text, failed: false });
    draw();
    article.querySelector(".editor textarea").focus();
  };
  const program = (label, write) => {
    const text = async () => write((await requestFor(state.chat, state.model, shownMessages().slice(0, placeOf(message)))).body);
    return copyButton(label, text, { title: `Copy the request as ${label}` });
  };
  const reply = message.role === "assistant", worded = message.text || message.transcript;
  return element("div", { className: "actions" },
    worded && copyButton("Copy", () => message.text || message.transcript),
    (worded || !reply) && button("Edit", edit, { disabled }),
    reply && button("Retry", () => askAgain(placeOf(message)), { disabled }),
    button("Remove", remove, { disabled }),
    reply && program("curl", asCurl),
    reply && program("Python", asPython));
}

// The user's message is answered anew. The model's is only changed.
function editor(message, edit) {
  const field = element("textarea", { value: edit.text, ariaLabel: "The message's text", required: !message.files.length });
  const asks = message.role === "user";
  const cancel = () => {
    state.edits.delete(message.id);
    draw();
  };
  const submit = () => {
    if (state.work) return;
    if (asks) return askAgain(placeOf(message) + 1, { text: edit.text, unsent: true });
    message.text = edit.text;
    state.edits.delete(message.id);
    changed();
  };
  field.oninput = () => (edit.text = field.value);
  if (asks) field.onkeydown = submitOnEnter;
  const buttons = [element("button", { className: "primary" }, asks ? "Send again" : "Save"), button("Cancel", cancel)];
  return Object.assign(form("editor", submit, field, element("div", { className: "row" }, ...buttons)), { onkeydown: onEscape(cancel) });
}

export function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

// A result stays in its field until the server has taken it. The model is asked once every call has one.
function callCard(message, call, disabled) {
  const field = element("textarea", { value: call.result, rows: 1, placeholder: "The tool's result", ariaLabel: "The tool's result", required: true, disabled });
  field.onkeydown = submitOnEnter;
  field.oninput = () => {
    call.result = field.value;
    changed();
  };
  const submit = () => {
    const missing = [...field.closest("article").querySelectorAll(".result textarea")].find((other) => !other.value);
    if (missing) missing.focus();
    else askAgain(placeOf(message) + 1);
  };
  const result = call.sent ? element("pre", {}, call.result) : form("row result", submit, field, element("button", { disabled }, "Send result"));
  return element("div", { className: "call" }, "Calls ", element("strong", {}, call.name), element("pre", {}, call.arguments), result);
}

// The view follows a growing reply, unless the reader has scrolled up.
new ResizeObserver(() => {
  const view = byId("scroller");
  if (view.scrollTop + view.clientHeight > lastHeight - 60) view.scrollTop = view.scrollHeight;
  lastHeight = view.scrollHeight;
}).observe(byId("log"));
