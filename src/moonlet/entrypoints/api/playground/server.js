// The page's calls to the API. It asks for the key whenever the server wants one.
import { byId, onEscape } from "./dom.js";

export const BASE = new URL("v1", location.href).href;
export const key = () => sessionStorage.getItem("key");

byId("lock").onkeydown = onEscape(() => {});
byId("lock").onsubmit = () => {
  sessionStorage.setItem("key", byId("key").value.trim());
  byId("key").value = "";
};

// Browsers word a network's failure for programmers.
const failing = (message) => () => Promise.reject(new Error(message));
const BROKEN = "The connection to the server broke before the reply was complete.";
const refusal = ({ message, param }) => Object.assign(new Error(message), { param });

async function request(path, options) {
  for (;;) {
    // Headers carry bytes, and the server compares those of UTF-8.
    const headers = key() ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key()))}` } : {};
    const response = await fetch(`${BASE}/${path}`, { ...options, headers }).catch(failing("The server cannot be reached."));
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw refusal(body?.error?.message ? body.error : { message: `The server answered ${response.status}.` });
    }
    byId("refused").hidden = !key();
    byId("lock").showModal();
    await new Promise((resolve) => byId("lock").addEventListener("close", resolve, { once: true }));
  }
}

const get = async (path, signal) => (await request(path, { signal })).json().catch(failing(BROKEN));

// Those that can chat. One that the server has not looked at yet has no capabilities here, and `model` gives them.
export async function models(signal) {
  return (await get("models", signal)).data.filter(({ task = "generate" }) => task === "generate");
}

export const model = (id, signal) => get(`models/${id.split("/").map(encodeURIComponent).join("/")}`, signal);

export async function* chunks(body, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  const response = await request("chat/completions", { method: "POST", body: JSON.stringify(streamed), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = "", piece; !(piece = await reader.read().catch(failing(BROKEN))).done; ) {
    const lines = (pending + piece.value).split("\n");
    pending = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw refusal(chunk.error);
      yield chunk;
    }
  }
  throw new Error(BROKEN);
}

// A browser can set no header on a WebSocket, so the key is offered as a subprotocol.
export function realtime(model) {
  if (/[^\w!#$%&'*+.^`|~-]/.test(key() ?? "")) throw new Error("To talk, the API key must be of letters, digits, dots and dashes.");
  const url = `${BASE.replace(/^http/, "ws")}/realtime?${new URLSearchParams({ model })}`;
  return new WebSocket(url, ["realtime", ...(key() ? [`openai-insecure-api-key.${key()}`] : [])]);
}
