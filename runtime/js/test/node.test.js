import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout } from "node:timers/promises";
import { pathToFileURL } from "node:url";
import { GCProfiler } from "node:v8";
import { runInNewContext } from "node:vm";
import { crc32 } from "node:zlib";
import { load } from "compressproj-runtime";
import { NAMES, stored } from "./files.js";
import { checkStored } from "./stored.js";

const HALVING = stored("halving").file; // Its frames have 8 samples.
const ramp = (length) => Float32Array.from({ length }, (_, i) => i / length);
const refuses = (call, message, code = "BAD_ARGUMENT") => assert.throws(call, { code, message });

test("a wrong .wasm file is named, and a later load starts anew", async () => {
  await assert.rejects(load(HALVING, { wasm: "absent.wasm" }), /compressproj\.wasm.*absent\.wasm/);
  await load(HALVING);
});

for (const name of NAMES) {
  test(`${name} gives its outputs, and is refused if damaged`, () =>
    checkStored(load, stored(name)));
}

test("a model loads from bytes, a path or a URL", async () => {
  const path = "stored/halving.cprt";
  const url = pathToFileURL(path);
  const inline = `data:;base64,${Buffer.from(HALVING).toString("base64")}`;
  for (const source of [HALVING.buffer, Buffer.from(HALVING), path, url, url.href, inline]) {
    const { name: _, ...port } = (await load(source)).inputs[0];
    assert.deepEqual(port, { type: "float32", isSequence: true, shape: [8], width: 8 });
  }
  await assert.rejects(load("absent.cprt"), { code: "CANNOT_READ", message: /absent\.cprt/ });
  await assert.rejects(load(7), { code: "BAD_ARGUMENT", message: /got Number/ });
});

test("a wrong call names its fault, and leaves the state as it was", async () => {
  const model = await load(stored("structures").file);
  const [stream, x] = [model.stream(), ramp(6)];
  stream.run(x);
  const state = stream.readState();
  refuses(() => stream.run(ramp(7)), /1 × steps × 6 numbers, got 7/);
  refuses(() => stream.run([...x]), /takes a Float32Array, got Array/);
  refuses(() => stream.run(new Int16Array(6)), /got Int16Array/);
  refuses(() => stream.run([x, x]), /an array for each of .*got 2/);
  refuses(() => stream.run(x, ramp(1)), /numbers, got 1/);
  refuses(() => stream.writeState(ramp(1)), /floats, got 1/);
  refuses(() => stream.reset(1), /rows 0 to 0, got 1/);
  for (const batch of [0, 1.5, "2", 2 ** 32 + 1])
    refuses(() => model.stream({ batch }), /batch must/);
  refuses(() => model.stream(2), /options.*got Number/);
  assert.ok(state.some(Boolean));
  assert.deepEqual(stream.readState(), state);
  const strided = (await load(stored("frames").file)).stream();
  refuses(() => strided.run(x), /a multiple of 2 steps, got 1/);
});

test("a reset starts one row anew, or all", async () => {
  const stream = (await load(stored("structures").file)).stream({ batch: 2 });
  stream.run(ramp(12));
  const state = stream.readState();
  stream.reset(1);
  assert.deepEqual(stream.readState(), state.fill(0, state.length / 2));
  stream.reset();
  assert.deepEqual(stream.readState(), state.fill(0));
});

// For a float, whole numbers and flags, this model gives gain × ids × flags, ids + 1 and ids > 0.
test("several ports take an array each, of their own type and steps", async () => {
  const model = await load("ports.cprt");
  assert.deepEqual(
    model.inputs.map((port) => port.name),
    ["gain", "ids", "längs 模型"],
  );
  const inputs = [Float32Array.of(2), Int32Array.of(3, -1, 4), Uint8Array.of(1, 0, 1)];
  const expected = [Float32Array.of(6, -0, 8), Int32Array.of(4, 0, 5), Uint8Array.of(1, 0, 1)];
  assert.deepEqual(model.run(inputs), expected);
  const outputs = expected.map((array) => array.map(() => 9));
  assert.equal(model.stream().run(inputs, outputs), outputs);
  assert.deepEqual(outputs, expected);
  refuses(
    () => model.stream().run(inputs.with(2, Uint8Array.of(1))),
    /'längs 模型' takes 3 numbers/,
  );
  refuses(() => model.run(inputs.with(1, Int32Array.of(0, 0, 2 ** 25))), /holds 33554432/);
});

test("an array from another realm will do, and so will one array for both ends", async () => {
  const x = runInNewContext("new Float32Array(8).fill(3)");
  (await load(HALVING)).stream().run(x, x);
  assert.deepEqual([...x], Array(8).fill(1.5));
});

test("a stream outlives its model and a growth of the memory, but not its own end", async () => {
  const model = await load(HALVING);
  const [stream, y] = [model.stream(), new Float32Array(8)];
  const earlier = stream.run(ramp(8));
  model.stream({ batch: 2 ** 21 }).free();
  model.free();
  model.free();
  assert.deepEqual(
    stream.run(ramp(8), y),
    ramp(8).map((x) => x / 2),
  );
  assert.deepEqual(earlier, y);
  stream.free();
  for (const call of [() => model.stream(), () => model.run(y), () => stream.run(y)])
    refuses(call, /freed/);
});

test("sizes beyond 32 bits are refused", async () => {
  const model = await load(stored("attention").file);
  for (let bits = 22; bits <= 28; bits++)
    refuses(() => model.stream({ batch: 2 ** bits }), /memory|TB/, "OUT_OF_MEMORY");
});

test("the memory runs out with an error, and forgotten streams give it back", async () => {
  const model = await load(HALVING);
  const large = () => model.stream({ batch: 2 ** 22 });
  refuses(() => Array.from({ length: 20 }, large), /not enough memory/, "OUT_OF_MEMORY");
  globalThis.gc();
  await setTimeout(100);
  large().free();
});

test("frames that are written into the caller's arrays make no garbage", async () => {
  const stream = (await load(stored("quick").file)).stream();
  const x = ramp(6);
  const collections = (outputs) => {
    globalThis.gc();
    const profiler = new GCProfiler();
    profiler.start();
    for (let frame = 0; frame < 1e6; frame++) stream.run(x, outputs);
    return profiler.stop().statistics.length;
  };
  assert.equal(collections(stream.run(x)), 0);
  assert.ok(collections() > 0);
});

test("a changed file with a right checksum runs or is refused, and never traps", async () => {
  let seed = 1;
  const random = (below) => {
    seed = (seed * 48271) % 2147483647;
    return seed % below;
  };
  let ran = 0;
  for (const { file } of NAMES.map(stored)) {
    for (let trial = 0; trial < 300; trial++) {
      const changed = file.with(24 + random(file.length - 24), [0, 1, 127, random(256)][trial % 4]);
      new DataView(changed.buffer).setUint32(12, crc32(changed.subarray(24)), true);
      try {
        const model = await load(changed);
        model.run(ramp(2 * model.inputs[0].width));
        model.free();
        ran++;
      } catch (error) {
        assert.ok(error.code, error);
      }
    }
  }
  assert.ok(ran > 0);
});
