// The Markdown that chat models write, as DOM nodes. HTML in it stays text, and pictures stay links.
import { element } from "./dom.js";

const FENCE = /^(\s*)(`{3,}|~{3,})[^`]*$/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^ *([-*_])( *\1){2,} *$/;
const QUOTE = /^ *> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^[ |:-]*-[ |:-]*$/;
const INLINE = new RegExp([
  /\\(?<escaped>[\\`*_~[\]|])/,
  /(?<ticks>`{1,3})(?<code>[^`]+)\k<ticks>/,
  /\*\*(?<strong>\S.{0,999}?)\*\*/,
  /~~(?<del>\S.{0,999}?)~~/,
  /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_](?:[^*_\n]*[^\s*_])?)\k<mark>(?!\w)/,
  /!?\[(?<label>[^[\]\n]*)\]\((?<href>https?:\/\/[^\s)]+)\)/,
].map((pattern) => pattern.source).join("|"), "g");
const DEEPEST = 12;

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);

function blocks(lines, depth) {
  const nodes = [];
  let at = 0;
  const takeWhile = (test) => {
    const start = at;
    while (at < lines.length && test(lines[at])) at++;
    return lines.slice(start, at);
  };
  const startsTable = () => lines[at].includes("|") && lines[at + 1]?.includes("|") && TABLE_RULE.test(lines[at + 1]);
  const startsBlock = (line) => !line.trim() || [FENCE, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(line));

  while (at < lines.length) {
    const line = lines[at];
    let match;
    if (!line.trim()) {
      at++;
    } else if ((match = FENCE.exec(line))) {
      at++;
      const code = takeWhile((next) => !next.trim().startsWith(match[2]));  // open to the end while it streams
      nodes.push(element("pre", {}, code.map((next) => unindented(next, match[1].length)).join("\n")));
      at++;
    } else if ((match = HEADING.exec(line))) {
      nodes.push(element(`h${match[1].length}`, {}, ...inline(match[2])));
      at++;
    } else if (RULE.test(line)) {
      nodes.push(element("hr"));
      at++;
    } else if (QUOTE.test(line) && depth < DEEPEST) {
      const quoted = takeWhile((next) => QUOTE.test(next)).map((next) => next.replace(QUOTE, ""));
      nodes.push(element("blockquote", {}, ...blocks(quoted, depth + 1)));
    } else if ((match = ITEM.exec(line)) && depth < DEEPEST) {
      at++;
      const inside = takeWhile((next) => !next.trim() || next.search(/\S/) > match[1].length);
      const item = [line.slice(match[0].length), ...inside.map((next) => unindented(next, match[0].length))];
      const start = parseInt(match[2]), tag = Number.isNaN(start) ? "ul" : "ol";
      if (nodes.at(-1)?.localName !== tag) nodes.push(element(tag, tag === "ol" ? { start } : {}));
      nodes.at(-1).append(element("li", {}, ...blocks(item, depth + 1)));
    } else if (startsTable()) {
      const [head, , ...body] = takeWhile((next) => next.includes("|"));
      nodes.push(element("table", {}, row(head, "th"), ...body.map((next) => row(next, "td"))));
    } else {
      at++;
      const rest = takeWhile((next) => !startsBlock(next) && !startsTable());
      nodes.push(element("p", {}, ...inline([line, ...rest].join("\n").trim())));
    }
  }
  return nodes;
}

const unindented = (line, most) => line.slice(Math.min(most, Math.max(0, line.search(/\S/))));

function row(line, tag) {
  const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  return element("tr", {}, ...cells.map((cell) => element(tag, {}, ...inline(cell.trim()))));
}

function inline(text) {
  const nodes = [];
  let done = 0;
  for (const { 0: whole, index, groups } of text.matchAll(INLINE)) {
    nodes.push(text.slice(done, index));
    done = index + whole.length;
    const styled = ["strong", "del", "em"].find((tag) => groups[tag]);
    if (styled) nodes.push(element(styled, {}, ...inline(groups[styled])));
    else if (groups.code) nodes.push(element("code", {}, groups.code));
    else if (groups.href) nodes.push(element("a", { href: groups.href, target: "_blank", rel: "noreferrer" }, groups.label || groups.href));
    else nodes.push(groups.escaped);
  }
  return [...nodes, text.slice(done)];
}
