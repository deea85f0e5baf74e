// The page's calls to the API. It asks for the key whenever the server wants one.
import { byId } from "./dom.js";

async function request(path, options = {}) {
  for (;;) {
    const key = sessionStorage.getItem("key");
    // Headers carry bytes, and the server compares those of UTF-8.
    const headers = key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
    const response = await fetch(path, { ...options, headers });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
    }
    byId("refused").hidden = !key;
    byId("lock").showModal();
    await new Promise((resolve) => (byId("lock").onclose = resolve));
    sessionStorage.setItem("key", byId("key").value.trim());
    byId("key").value = "";
  }
}

export async function model() {
  return (await (await request("v1/models")).json()).data[0];
}

export async function* chunks(body, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  const response = await request("v1/chat/completions", { method: "POST", body: JSON.stringify(streamed), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (pending + piece.value).split("\n");
    pending = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply was complete.");
}
