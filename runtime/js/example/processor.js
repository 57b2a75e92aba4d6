// An AudioWorklet that passes one channel through a model, `frame - 1` samples late. A new frame
// begins every `hop` samples, and the model's frames are added up where they overlap.
import { load } from "../dist/compressproj.mjs";

/** @typedef {{ wasm: ArrayBuffer, file: ArrayBuffer, frame: number, hop: number }} Settings */

class ModelProcessor extends AudioWorkletProcessor {
  /** @type {import("../dist/compressproj.mjs").Stream | undefined} */
  stream;
  gathered = 0; // The samples since the last frame.

  /** @param {{ processorOptions: Settings }} options */
  constructor({ processorOptions: { wasm, file, frame, hop } }) {
    super();
    this.hop = hop;
    this.heard = new Float32Array(frame);
    this.made = new Float32Array(frame);
    this.sum = new Float32Array(frame);
    // The page gets null once the processor is ready, or else the error's message.
    load(file, { wasm })
      .then((model) => {
        this.stream = model.stream();
        this.port.postMessage(null);
      })
      .catch((error) => this.port.postMessage(error.message));
  }

  /**
   * @param {Float32Array[][]} inputs A source that has ended gives no channel.
   * @param {Float32Array[][]} outputs
   */
  process(inputs, outputs) {
    const input = inputs[0][0];
    const output = outputs[0][0];
    for (let i = 0; i < output.length; i++) {
      this.heard[this.heard.length - this.hop + this.gathered] = input ? input[i] : 0;
      if (++this.gathered === this.hop) this.runFrame();
      output[i] = this.sum[this.gathered];
    }
    return true;
  }

  runFrame() {
    const { heard, made, sum, hop } = this;
    this.stream?.run(heard, made); // It writes into `made`, and so leaves no garbage.
    heard.copyWithin(0, hop);
    sum.copyWithin(0, hop).fill(0, -hop);
    for (let i = 0; i < sum.length; i++) sum[i] += made[i];
    this.gathered = 0;
  }
}

registerProcessor("model", ModelProcessor);
