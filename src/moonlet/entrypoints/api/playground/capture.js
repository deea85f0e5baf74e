// An audio worklet: turns the microphone's sound into pieces of 16-bit samples at the rate that is asked for.
registerProcessor("capture", class extends AudioWorkletProcessor {
  #piece = [];
  #sum = 0;
  #count = 0;
  #owed = 0;  // output samples

  constructor({ processorOptions: { rate } }) {
    super();
    this.rate = rate;
  }

  // Not every browser lets a microphone into a context of another rate. A mean is filter enough for speech.
  process([[samples = []]]) {
    for (const sample of samples) {
      this.#sum += sample;
      this.#count++;
      this.#owed += this.rate / sampleRate;
      if (this.#owed < 1) continue;
      for (; this.#owed >= 1; this.#owed--) this.#piece.push(32767 * Math.max(-1, Math.min(1, this.#sum / this.#count)));
      this.#sum = this.#count = 0;
    }
    if (this.#piece.length >= this.rate / 20) this.port.postMessage(Int16Array.from(this.#piece.splice(0)));
    return true;
  }
});
