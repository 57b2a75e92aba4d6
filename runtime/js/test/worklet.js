// Checks each stored model that it is sent, and answers "passed" or the fault.
import { load } from "./node_modules/compressproj-runtime/dist/compressproj.mjs";
import { checkStored } from "./stored.js";

class Checker extends AudioWorkletProcessor {
  constructor({ processorOptions: { wasm, model } }) {
    super();
    checkStored((file) => load(file, { wasm }), model)
      .then(() => "passed", String)
      .then((answer) => this.port.postMessage(answer));
  }

  process() {}
}

registerProcessor("checker", Checker);
