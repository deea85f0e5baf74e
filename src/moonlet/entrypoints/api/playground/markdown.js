// A reply's Markdown, code and mathematics. HTML in it stays text, and pictures stay links.
import { copyButton, drawChildren, element } from "./dom.js";
import { Marked } from "./vendor/marked/marked.esm.js";

const { DOMPurify, hljs, temml } = window;
const SAFE = {
  ALLOWED_TAGS: "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr input li ol p pre span strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: "align checked class disabled href start title type".split(" "),
  RETURN_DOM_FRAGMENT: true,
};
const DISPLAY = String.raw`\$\$(?<dollars>[^]+?)\$\$|\\\[(?<brackets>[^]+?)\\\]`;
// No space inside a single dollar sign and no digit after the second, so that "$5 and $10" are prices.
const INLINE = String.raw`\\\((?<round>[^]+?)\\\)|\$(?<dollar>[^\s$](?:[^$\n\x60]*[^\s$\\\x60])?)\$(?!\d)`;

const escaped = (text) => element("p", {}, text).innerHTML;

const mathematics = (level, start, pattern) => ({
  name: `${level}Math`,
  level,
  start: (source) => start.exec(source)?.index,
  tokenizer(source) {
    const match = pattern.exec(source), { dollars, brackets, round, dollar } = match?.groups ?? {};
    if (match) return { type: `${level}Math`, raw: match[0], tex: dollars ?? brackets ?? round ?? dollar, display: !(round ?? dollar) };
  },
  renderer: ({ tex, display }) => `<span class="math${display ? " display" : ""}">${escaped(tex)}</span>`,
});

const marked = new Marked({
  breaks: true,
  tokenizer: { html() {}, tag() {} },
  renderer: {
    image({ href, text }) {
      return element("a", { href }, text || href).outerHTML;
    },
  },
  extensions: [
    mathematics("block", /\n *(\$\$|\\\[) *\n/, new RegExp(String.raw`^ *(?=(?:\$\$|\\\[) *\n)(?:${DISPLAY})`)),
    mathematics("inline", /\$|\\[[(]/, new RegExp(`^(?:${DISPLAY}|${INLINE})`)),
  ],
});

const drawn = new WeakMap();

// While a reply grows, only its last block is made again.
export function drawMarkdown(parent, text) {
  if (drawn.get(parent) === text) return;
  drawn.set(parent, text);
  try {
    const tokens = marked.lexer(text), links = Object.keys(tokens.links).length;
    drawChildren(parent, tokens.map((token, index) => token.raw.trim() && [[index, token.raw, links], () => block(token)]));
  } catch {  // nested too deeply for the parser
    parent.replaceChildren(element("div", { className: "text" }, text));
  }
}

function block(token) {
  const node = element("div", {}, DOMPurify.sanitize(marked.parser([token]), SAFE));
  for (const link of node.querySelectorAll("a")) {
    if (/^(https?|mailto):/i.test(link.getAttribute("href"))) Object.assign(link, { target: "_blank", rel: "noreferrer" });
    else link.replaceWith(...link.childNodes);
  }
  node.querySelectorAll(".math").forEach(typeset);
  for (const code of node.querySelectorAll("pre > code")) {
    const text = code.textContent.replace(/\n$/, ""), language = code.className.replace("language-", "");
    if (hljs.getLanguage(language)) code.replaceChildren(DOMPurify.sanitize(hljs.highlight(text, { language }).value, SAFE));
    const frame = element("div", { className: "code" }, copyButton("Copy code", text));
    code.parentNode.replaceWith(frame);
    frame.append(code.parentNode);
  }
  return node;
}

function typeset(node) {
  const tex = node.textContent;
  try {
    temml.render(tex, node, { displayMode: node.matches(".display"), throwOnError: true, maxSize: [20, 200] });
    node.querySelectorAll("[id]").forEach((labelled) => labelled.removeAttribute("id"));  // \label could take one of the page's
  } catch {
    node.replaceChildren(element("code", {}, tex));
  }
}
