// The package and its example in headless Chromium, from a server that sets no special headers.
import assert from "node:assert/strict";
import { once } from "node:events";
import { readFile, writeFile } from "node:fs/promises";
import { createServer } from "node:http";
import { extname } from "node:path";
import { after, test } from "node:test";
import puppeteer from "puppeteer-core";
import { NAMES, stored } from "./files.js";

const PACKAGE = "/node_modules/compressproj-runtime";
const TYPES = { ".html": "text/html", ".js": "text/javascript", ".mjs": "text/javascript" };

const server = createServer(({ url }, response) => {
  response.setHeader("Content-Type", TYPES[extname(url)] ?? "application/octet-stream");
  readFile(`.${url}`).then(
    (bytes) => response.end(bytes),
    () => response.writeHead(404).end(),
  );
});
await once(server.listen(0, "127.0.0.1"), "listening");
const browser = await puppeteer.launch({
  executablePath: "/usr/bin/chromium",
  args: ["--no-sandbox"],
});
after(() => browser.close().finally(() => server.close()));

async function opened() {
  const page = await browser.newPage();
  await page.goto(`http://127.0.0.1:${server.address().port}${PACKAGE}/example/index.html`);
  return page;
}

// This runs in the browser.
async function checkInPageAndWorklet(folder, name, hasData) {
  const bytes = async (url) => (await fetch(url)).arrayBuffer();
  const file = new Uint8Array(await bytes(`/stored/${name}.cprt`));
  const model = {
    name,
    file,
    data: hasData ? new Float32Array(await bytes(`/stored/${name}.f32`)) : null,
  };
  const { load } = await import(`${folder}/dist/compressproj.mjs`);
  await (await import("/stored.js")).checkStored(load, model);

  const context = new OfflineAudioContext(1, 128, 16000);
  await context.audioWorklet.addModule("/worklet.js");
  const processorOptions = { wasm: await bytes(`${folder}/dist/compressproj.wasm`), model };
  const { port } = new AudioWorkletNode(context, "checker", { processorOptions });
  return new Promise((resolve) => {
    port.onmessage = ({ data }) => resolve(data);
  });
}

for (const { name, data } of NAMES.map(stored)) {
  test(`${name} gives its outputs, and is refused if damaged, in a page and a worklet`, async () => {
    const page = await opened();
    assert.equal(await page.evaluate(checkInPageAndWorklet, PACKAGE, name, !!data), "passed");
  });
}

test("a page loads a model from a URL, and names one that is absent", async () => {
  const answers = await (await opened()).evaluate(async (folder) => {
    const { load } = await import(`${folder}/dist/compressproj.mjs`);
    const model = await load("/stored/halving.cprt");
    return [model.inputs[0].width, await load("/absent.cprt").catch((error) => error.message)];
  }, PACKAGE);
  assert.deepEqual(answers, [8, "Cannot read /absent.cprt: the server answered 404."]);
});

// ---- The example ----

const SAMPLES = Float32Array.from({ length: 20_001 }, (_, i) => Math.sin(i * i) / 2);

function wav(samples, channels) {
  const header = Buffer.from("RIFF....WAVEfmt ....................data....");
  const words = {
    4: 36 + samples.byteLength,
    16: 16,
    20: 3 + (channels << 16),
    24: 16000,
    28: 64000 * channels,
    32: 4 * channels + (32 << 16),
    40: samples.byteLength,
  };
  for (const [at, word] of Object.entries(words)) header.writeUInt32LE(word, Number(at));
  return Buffer.concat([header, Buffer.from(samples.buffer)]);
}

await writeFile("mono.wav", wav(SAMPLES, 1));
await writeFile("left.wav", wav(Float32Array.from([...SAMPLES].flatMap((x) => [x, 0])), 2));

// Fills in the form, and returns what the page then says and what it sends to the speakers.
async function played(model, sound, hop = "") {
  const page = await opened();
  await page.evaluate(() => {
    const { start } = AudioBufferSourceNode.prototype;
    AudioBufferSourceNode.prototype.start = function () {
      if (this.context instanceof AudioContext) window.samples = [...this.buffer.getChannelData(0)];
      start.call(this);
    };
  });
  await (await page.$("#model")).uploadFile(model);
  await (await page.$("#sound")).uploadFile(sound);
  await page.type("#hop", hop);
  await page.click("#run");
  await page.waitForSelector("#run:enabled");
  return page.evaluate(() => ({
    said: document.querySelector("output").value,
    samples: window.samples,
  }));
}

for (const [sound, hop, gain] of [
  ["mono.wav", "", 0.5],
  ["mono.wav", "4", 1],
  ["left.wav", "2", 1],
]) {
  test(`the example plays ${sound} in time, with a hop of ${hop || "a frame"}`, async () => {
    const { said, samples } = await played("stored/halving.cprt", sound, hop);
    assert.match(said, /^A frame of 8 samples takes [\d.]+ µs/);
    assert.equal(samples.length, SAMPLES.length);
    assert.ok(SAMPLES.every((x, i) => Math.abs(samples[i] - gain * x) < 1e-6));
  });
}

test("the example says what is wrong, and plays nothing", async () => {
  for (const [message, ...form] of [
    [/not a model file/, "mono.wav", "mono.wav"],
    [/does not map samples/, "stored/streaming.cprt", "mono.wav"],
    [/cannot read the sound/, "stored/halving.cprt", "stored/halving.cprt"],
    [/8 samples, so the next cannot begin 9/, "stored/halving.cprt", "mono.wav", "9"],
  ]) {
    const { said, samples } = await played(...form);
    assert.match(said, message);
    assert.equal(samples, undefined);
  }
});
