// One reply: what has arrived of it, and how it is shown.
import { element } from "./dom.js";
import { markdown } from "./markdown.js";
import { Speaker } from "./speaker.js";

export class Reply {
  text = "";
  reasoning = "";
  calls = [];
  #summary = element("summary", {}, "Thinking…");
  #thought = element("div");
  #fold = element("details", { className: "reasoning", open: true, hidden: true }, this.#summary, this.#thought);
  #answer = element("div", { className: "answer" });
  #figures = element("p", { className: "figures" }, "Reading…");
  #cards = [];
  #asked = performance.now();
  #first; #latest; #thinking = true; #drawing = 0; #ending = "";
  node = element("article", { className: "assistant" }, this.#fold, this.#answer, this.#figures);

  constructor(spoken) {
    this.speaker = spoken ? new Speaker() : null;
  }

  add({ choices: [choice], usage }) {
    const { content = "", reasoning = "", tool_calls: calls = [], audio } = choice?.delta ?? {};
    if (usage && usage.completion_tokens > (this.#latest?.tokens ?? 0)) {
      this.#latest = { tokens: usage.completion_tokens, time: performance.now() };
      this.#first ??= this.#latest;
    }
    if (choice?.finish_reason === "length") this.#ending = "cut off at the limit";
    if (audio?.data) this.speaker.add(audio.data);
    if (reasoning) this.#thought.append(reasoning);
    if (content || calls.length) this.#foldAway();
    this.reasoning += reasoning;
    this.text += content;
    calls.forEach((call) => this.#addToCall(call));
    this.#drawing ||= requestAnimationFrame(() => this.#draw());
  }

  end(ending) {
    this.#ending = ending ?? this.#ending;
    if (ending) {  // a call that was cut short cannot be answered
      this.speaker?.silence();
      this.calls = [];
    }
    this.#foldAway();
    this.#draw();
    const sound = this.speaker?.file();
    if (sound) this.#figures.before(element("audio", { controls: true, src: URL.createObjectURL(sound), onplay: () => this.speaker.silence() }));
  }

  get message() {
    return { role: "assistant", content: this.text, reasoning: this.reasoning, tool_calls: this.calls };
  }

  // Offers a field under each call. Resolves to the messages that carry the results, once all are given.
  results() {
    return Promise.all(this.calls.map((call, index) => new Promise((resolve) => {
      const field = element("input", { placeholder: "The tool's result", ariaLabel: "The tool's result", required: true });
      const form = element("form", { className: "row result" }, field, element("button", {}, "Send result"));
      form.onsubmit = (event) => {
        event.preventDefault();
        form.replaceWith(element("pre", {}, field.value));
        resolve({ role: "tool", tool_call_id: call.id, content: field.value });
      };
      this.#cards[index].append(form);
    })));
  }

  #addToCall({ index, id, function: piece }) {
    if (id) {
      this.calls[index] = { id, type: "function", function: { name: piece.name, arguments: "" } };
      this.#cards[index] = element("div", { className: "call" }, "Calls ", element("strong", {}, piece.name), element("pre"));
      this.#figures.before(this.#cards[index]);
    }
    this.calls[index].function.arguments += piece.arguments;
    this.#cards[index].lastChild.append(piece.arguments);
  }

  #foldAway() {
    if (!this.#thinking) return;
    this.#thinking = this.#fold.open = false;
    this.#summary.textContent = `Thought for ${((performance.now() - (this.#first?.time ?? this.#asked)) / 1000).toFixed(1)} s`;
  }

  #draw() {
    cancelAnimationFrame(this.#drawing);
    this.#drawing = 0;
    this.#fold.hidden = !this.reasoning;
    // Blocks that have not changed stay, and with them what the reader has selected.
    const blocks = markdown(this.text), shown = [...this.#answer.children];
    const kept = blocks.findIndex((block, index) => !block.isEqualNode(shown[index] ?? null));
    shown.slice(kept < 0 ? blocks.length : kept).forEach((block) => block.remove());
    if (kept >= 0) this.#answer.append(...blocks.slice(kept));

    const first = this.#first, latest = this.#latest;
    const figures = [
      latest && `${latest.tokens} tokens`,
      latest?.time > first?.time && `${((latest.tokens - first.tokens) * 1000 / (latest.time - first.time)).toFixed(1)} tokens a second`,
      first && `first after ${((first.time - this.#asked) / 1000).toFixed(2)} s`,
      this.#ending,
    ].filter(Boolean);
    if (figures.length) this.#figures.textContent = figures.join(" · ");
  }
}
