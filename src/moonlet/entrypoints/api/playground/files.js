// A file is { id, name, kind, blob }, with a `problem` once the server has refused it.
import { element } from "./dom.js";

export const KINDS = {
  image: { plural: "images", picker: "image/*,.heic", type: /^image\//, ending: /\.(heic|heif|avif|tiff?)$/i,
    start: /^(\xff\xd8\xff|\x89PNG|GIF8|RIFF.{4}WEBP|II\*\0|MM\0\*|BM.{4}\0{4}|.{4}ftyp(hei|mif1|avif))/s },
  audio: { plural: "audio", picker: "audio/*", type: /^audio\//, ending: /\.(m4a|flac|opus|amr)$/i,
    start: /^(RIFF.{4}WAVE|OggS|fLaC|ID3|\xff[\xf1-\xfb]|#!AMR|.{4}ftypM4A)/s },
  video: { plural: "videos", picker: "video/*,.mkv", type: /^video\//, ending: /\.(mkv|mov|avi|flv)$/i,
    start: /^(.{4}ftyp|\x1aE\xdf\xa3|RIFF.{4}AVI )/s },
  pdf: { plural: "PDFs", picker: ".pdf", type: /^application\/pdf$/, ending: /\.pdf$/i, start: /^%PDF-/ },
};
const LARGEST = 256 * 2 ** 20;  // as base64, not much more fits in a browser's string

// `crypto.randomUUID` is missing over plain HTTP.
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

// Only sound and video keep their type: opened in a tab, an SVG or HTML file would be a page of this origin.
export function newFile(name, kind, pieces, type = "") {
  const blob = new Blob(pieces, { type: /^(audio|video)\/[\w.-]+(?=;|$)/.exec(type)?.[0] ?? "application/octet-stream" });
  return { id: newId(), name, kind, blob };
}

// A copy of a file from the disk, which may change afterwards. Its `kind` is undefined if it is no media.
export async function readFile(file) {
  if (file.size > LARGEST) throw new Error(`it is larger than ${LARGEST >> 20} MiB`);
  const bytes = await file.arrayBuffer().catch(() => Promise.reject(new Error("it cannot be read")));
  const start = String.fromCharCode(...new Uint8Array(bytes.slice(0, 16)));
  const by = (sign, text) => Object.keys(KINDS).find((kind) => KINDS[kind][sign].test(text));
  return newFile(file.name, by("type", file.type) ?? by("ending", file.name) ?? by("start", start), [bytes], file.type);
}

export const dataUrl = ({ name, blob }) => new Promise((resolve, reject) => {
  const reader = new FileReader();
  reader.onload = () => resolve(reader.result);
  reader.onerror = () => reject(new Error(`${name} cannot be read.`));
  reader.readAsDataURL(blob);
});

export function fromBase64(text) {
  const characters = atob(text), bytes = new Uint8Array(characters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = characters.charCodeAt(at);
  return bytes;
}

const urls = new Map();

export function preview({ name, kind, blob }) {
  if (kind === "pdf") return null;
  if (!urls.has(blob)) urls.set(blob, URL.createObjectURL(blob));
  const shown = element(kind === "image" ? "img" : kind, { src: urls.get(blob), alt: name, controls: true });
  shown.onerror = () => shown.remove();  // the server reads more formats than a browser does
  return shown;
}

export function releasePreviews() {
  urls.forEach((url) => URL.revokeObjectURL(url));
  urls.clear();
}
