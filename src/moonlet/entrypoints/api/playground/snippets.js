// A request as a program. The key is read from the environment, and is never written into one.
import { BASE, key } from "./server.js";

const quoted = (word) => `'${word.replaceAll("'", "'\\''")}'`;

// On standard input, since a picture is longer than an argument may be.
export function asCurl(body) {
  const headers = ["-H 'Content-Type: application/json'", ...(key() ? ['-H "Authorization: Bearer $API_KEY"'] : [])];
  return `curl ${quoted(`${BASE}/chat/completions`)} ${headers.join(" ")} --data-binary @- <<'JSON'\n${JSON.stringify(body, null, 2)}\nJSON\n`;
}

export function asPython({ chat_template_kwargs, ...body }) {
  if (chat_template_kwargs) body.extra_body = { chat_template_kwargs };
  if (body.audio) body.audio = { ...body.audio, format: "wav" };
  const imports = [body.audio && "import base64", key() && "import os"].filter(Boolean);
  return [
    ...(imports.length ? [...imports, ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${literal(BASE)}, api_key=${key() ? 'os.environ["API_KEY"]' : '"none"'})`,
    "reply = client.chat.completions.create(",
    ...Object.entries(body).map(([name, value]) => `    ${name}=${literal(value).replaceAll("\n", "\n    ")},`),
    ")",
    "message = reply.choices[0].message",
    ...(body.audio ? SAVE_SOUND : ["if message.content:", "    print(message.content)"]),
    ...(body.tools ? ["for call in message.tool_calls or []:", "    print(call.function.name, call.function.arguments)"] : []),
    "",
  ].join("\n");
}

const SAVE_SOUND = [
  "if message.audio:",
  "    print(message.audio.transcript)",
  '    with open("reply.wav", "wb") as file:',
  "        file.write(base64.b64decode(message.audio.data))",
  "elif message.content:",
  "    print(message.content)",
];

// JSON is Python, but for three words outside its strings.
const WORDS = { true: "True", false: "False", null: "None" };
const literal = (value) => JSON.stringify(value ?? null, null, 4).replace(/(?<=^|\s)(true|false|null)(?=,?(\n|$))/g, (word) => WORDS[word]);
