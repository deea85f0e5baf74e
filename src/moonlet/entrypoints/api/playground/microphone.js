// The microphone is held for as long as a signal has not been aborted, and no longer.
import { RATE } from "./speaker.js";

const REFUSALS = {
  NotAllowedError: "The browser does not allow this page the microphone.",
  NotFoundError: "No microphone was found.",
};

// Null if the signal came while the browser was still asking.
async function microphone(signal) {
  const asked = navigator.mediaDevices.getUserMedia({ audio: { echoCancellation: true } });
  const release = () => asked.then((stream) => stream.getTracks().forEach((track) => track.stop()), () => {});
  const stream = await Promise.race([asked, aborted(signal).then(() => void release())]).catch((error) => {
    throw new Error(REFUSALS[error.name] ?? `The microphone cannot be used: ${error.message}`);
  });
  return signal.aborted ? null : stream;
}

export const aborted = (signal) => new Promise((resolve) => (signal.aborted ? resolve() : signal.addEventListener("abort", resolve)));

// Resolves to the recording once it has been stopped, or to null if it holds nothing.
export async function record(signal) {
  const stream = await microphone(signal);
  if (!stream) return null;
  const recorder = new MediaRecorder(stream);
  recorder.start();
  aborted(signal).then(() => recorder.stop());
  const { data } = await new Promise((resolve) => (recorder.ondataavailable = resolve));
  return data.size ? new File([data], "Recording", { type: data.type || "audio/webm" }) : null;
}

// Starts to pass what is heard to `hear`, as base64.
export async function listen(signal, hear) {
  const context = new AudioContext();
  aborted(signal).then(() => context.close());
  const [stream] = await Promise.all([microphone(signal), context.audioWorklet.addModule(new URL("capture.js", import.meta.url))]);
  if (signal.aborted) return;
  const mono = { channelCount: 1, channelCountMode: "explicit" };
  const capture = new AudioWorkletNode(context, "capture", { ...mono, processorOptions: { rate: RATE } });
  capture.port.onmessage = ({ data }) => hear(btoa(String.fromCharCode(...new Uint8Array(data.buffer))));
  context.createMediaStreamSource(stream).connect(capture).connect(context.destination);  // it puts out silence
}
