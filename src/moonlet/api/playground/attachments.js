// Files and recordings, as the parts of a message.
import { element } from "./dom.js";

// Browsers give some of these no type.
const ENDINGS = { image: /\.(heic|heif|avif|tiff?)$/i, video: /\.(mkv|mov|avi|flv)$/i, audio: /\.(m4a|flac|opus|amr)$/i };

export const PICKER_TYPES = { image: "image/*,.heic", video: "video/*,.mkv", audio: "audio/*", pdf: ".pdf" };

export function kindOf(file) {
  if (file.type === "application/pdf") return "pdf";
  return Object.keys(ENDINGS).find((kind) => file.type.startsWith(`${kind}/`) || ENDINGS[kind].test(file.name));
}

export async function part(file) {
  const kind = kindOf(file), reader = new FileReader();
  const url = await new Promise((resolve, reject) => {
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(new Blob([file]));  // without its type, in which a recorder may put a comma
  });
  return kind === "pdf" ? { type: "file", file: { file_data: url } } : { type: `${kind}_url`, [`${kind}_url`]: { url } };
}

export function preview(file) {
  const kind = kindOf(file), name = element("code", {}, file.name);
  if (kind === "pdf") return name;
  const shown = element(kind === "image" ? "img" : kind, { src: URL.createObjectURL(file), alt: file.name, controls: true });
  shown.onerror = () => shown.replaceWith(name);  // the server reads more formats than a browser does
  return shown;
}

// Starts the microphone, and returns the function that stops it and gives the recording.
export async function record() {
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
  const recorder = new MediaRecorder(stream);
  recorder.start();
  return () => new Promise((resolve) => {
    recorder.ondataavailable = ({ data }) => resolve(new File([data], "Recording", { type: data.type || "audio/webm" }));
    recorder.stop();
    stream.getTracks().forEach((track) => track.stop());
  });
}
