// Passes a sound through processor.js as fast as it can, and plays the result. In an AudioContext,
// the same processor would work on a microphone.
import { load } from "../dist/compressproj.mjs";

/** @import { Model } from "../dist/compressproj.mjs" */
/** @import { Settings } from "./processor.js" */

const form = document.forms[0];
const status = /** @type {HTMLOutputElement} */ (form.querySelector("output"));

/** @type {AudioContext | undefined} */
let speakers;
/** @type {AudioBufferSourceNode | undefined} */
let playing;

/** @param {string} id */
function field(id) {
  return /** @type {HTMLInputElement} */ (document.getElementById(id));
}

/** @param {string} id */
function chosenFile(id) {
  return /** @type {FileList} */ (field(id).files)[0].arrayBuffer();
}

/**
 * Returns the samples in a frame, which is the least that a stream of the model takes.
 * @param {Model} model
 */
function frameOf(model) {
  const ports = [...model.inputs, ...model.outputs];
  const frame = ports[0].width * model.stepMultiple;
  const floats = ports.length === 2 && ports.every((port) => port.type === "float32");
  if (floats && model.stream().run(new Float32Array(frame)).length === frame) return frame;
  throw new Error("This model does not map samples of sound to as many samples. Choose another.");
}

/**
 * @param {ArrayBuffer} bytes
 * @param {number} rate The browser resamples the sound to this.
 */
function decoded(bytes, rate) {
  return new OfflineAudioContext(1, 1, rate).decodeAudioData(bytes).catch(() => {
    throw new Error("This browser cannot read the sound. Convert it with: ffmpeg -i IN OUT.wav");
  });
}

/**
 * Returns the processor's output, as long as the sound and in time with it.
 * @param {AudioBuffer} sound
 * @param {Settings} settings
 */
async function processed(sound, settings) {
  const { length, sampleRate } = sound;
  const delay = settings.frame - 1;
  const context = new OfflineAudioContext(1, length + delay, sampleRate);
  await context.audioWorklet.addModule("processor.js");
  const node = new AudioWorkletNode(context, "model", {
    channelCount: 1,
    channelCountMode: "explicit",
    processorOptions: settings,
  });
  let failure = await new Promise((resolve) => {
    node.port.onmessage = ({ data }) => resolve(data);
  });
  if (failure) throw new Error(failure);
  node.onprocessorerror = ({ message }) => {
    failure = message;
  };
  const source = new AudioBufferSourceNode(context, { buffer: sound });
  source.connect(node).connect(context.destination);
  source.start();
  const late = await context.startRendering();
  if (failure) throw new Error(failure);
  const result = new AudioBuffer({ length, sampleRate });
  result.copyToChannel(late.getChannelData(0).subarray(delay), 0);
  return result;
}

/**
 * An AudioWorklet has no fine clock, so this times the same call here, on the middle of the sound.
 * @param {Model} model
 * @param {AudioBuffer} sound
 * @param {number} frame
 */
function secondsOfFrame(model, sound, frame) {
  const stream = model.stream();
  const [heard, made] = [new Float32Array(frame), new Float32Array(frame)];
  sound.copyFromChannel(heard, 0, sound.length >> 1);
  const turns = Array.from({ length: 9 }, () => {
    const start = performance.now();
    let frames = 0;
    for (; performance.now() - start < 30; frames += 10) {
      stream.reset(); // A model may have a limit on its steps.
      for (let i = 0; i < 10; i++) stream.run(heard, made);
    }
    return (performance.now() - start) / 1000 / frames;
  });
  return turns.sort((a, b) => a - b)[4];
}

/** @param {AudioBuffer} buffer */
function play(buffer) {
  playing?.stop();
  speakers ??= new AudioContext();
  playing = new AudioBufferSourceNode(speakers, { buffer });
  playing.connect(speakers.destination);
  playing.start();
}

async function run() {
  const file = await chosenFile("model");
  const wasm = await (await fetch("../dist/compressproj.wasm")).arrayBuffer();
  const model = await load(file, { wasm });
  const frame = frameOf(model);
  const hop = field("hop").valueAsNumber || frame;
  if (hop > frame)
    throw new Error(`A frame has ${frame} samples, so the next cannot begin ${hop} later.`);
  const sound = await decoded(await chosenFile("sound"), field("rate").valueAsNumber);
  const result = await processed(sound, { wasm, file, frame, hop });
  const seconds = secondsOfFrame(model, sound, frame);
  play(result);
  field("original").onclick = () => play(sound);
  field("original").disabled = field("stop").disabled = false;
  /** @param {number} number */
  const rounded = (number) => number.toLocaleString("en", { maximumSignificantDigits: 3 });
  const speed = hop / sound.sampleRate / seconds;
  return `A frame of ${frame} samples takes ${rounded(seconds * 1e6)} µs. That is ${rounded(speed)} times the speed at which the sound plays.`;
}

form.onsubmit = async (event) => {
  event.preventDefault();
  field("run").disabled = true;
  status.value = "Running…";
  status.value = await run().catch((error) => error.message);
  field("run").disabled = false;
};
field("stop").onclick = () => playing?.stop();
field("run").disabled = false;
status.value = "";
