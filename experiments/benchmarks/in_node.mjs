// Runs one contender of in_node.py, in the folder that holds its packages. Each line that it reads
// is a request in JSON, and it answers with a line.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const installed = createRequire(`${process.cwd()}/`);

// Each of these returns a function that runs a frame, and gives its output or a promise of it.
const ENGINES = {
  /** @type {(file: Uint8Array, x: Float32Array) => Promise<() => Float32Array>} */
  async "compressproj-runtime"(file, x) {
    const { load } = await import(pathToFileURL(installed.resolve("compressproj-runtime")).href);
    const [stream, y] = [(await load(file)).stream(), new Float32Array(x.length)];
    return () => stream.run(x, y);
  },

  /** @type {(file: Uint8Array, x: Float32Array) => Promise<() => Promise<Float32Array>>} */
  async "onnxruntime-web"(file, x) {
    const ort = installed("onnxruntime-web");
    ort.env.wasm.numThreads = 1;
    const session = await ort.InferenceSession.create(file);
    const [frame, zeros] = [x, x.map(() => 0)].map((row) => new ort.Tensor(row, [1, 1, x.length]));
    const given = { x: frame, h0: zeros, c0: zeros };
    return async () => {
      const { h, c } = await session.run(given, ["h", "c"]);
      [given.h0, given.c0] = [h, c];
      return h.data;
    };
  },
};

/**
 * Returns the time of each call. Only a promise is awaited, since that takes time too.
 * @param {() => unknown} call
 * @param {number} turn
 */
async function takeTurn(call, turn) {
  const seconds = [];
  const start = performance.now();
  for (let before = start; before - start < 1000 * turn; ) {
    const result = call();
    if (result instanceof Promise) await result;
    const now = performance.now();
    seconds.push((now - before) / 1000);
    before = now;
  }
  return seconds;
}

const [engine, path, numbers] = process.argv.slice(2);
const x = Float32Array.from(JSON.parse(numbers));
const call = await ENGINES[/** @type {keyof typeof ENGINES} */ (engine)](readFileSync(path), x);
for await (const line of createInterface({ input: process.stdin })) {
  const request = JSON.parse(line);
  console.log(
    JSON.stringify(request === "call" ? [...(await call())] : await takeTurn(call, request)),
  );
}
