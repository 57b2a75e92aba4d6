// What must hold for a stored model in Node, in a page and in an AudioWorklet. It is what
// tests/api_test.c asks of the native library, with the same expected outputs and tolerance.
const [BATCH, STEPS] = [3, 12];

function check(condition, claim) {
  if (!condition) throw new Error(`It is not so that ${claim}.`);
}

function checkClose(got, expected) {
  check(got.length === expected.length, `${got.length} numbers are ${expected.length}`);
  expected.forEach((wanted, i) => {
    check(Math.abs(got[i] - wanted) <= 1e-4 * (1 + Math.abs(wanted)), `${got[i]} is ${wanted}`);
  });
}

async function checkRefused(call, code, words = "") {
  const error = await Promise.resolve()
    .then(call)
    .then(
      () => null,
      (error) => error,
    );
  check(error?.code === code && error.message.includes(words), `${error} is ${code}`);
}

async function checkDamage(load, file) {
  for (let length = 0; length < file.length; length += 1 + (length >> 3)) {
    await checkRefused(() => load(file.subarray(0, length)), "BAD_FILE", "cut short");
  }
  for (let at = 0; at < file.length; at += 1 + (at >> 4)) {
    const code = at >= 8 && at < 12 ? "NEWER_FILE" : "BAD_FILE";
    await checkRefused(() => load(file.with(at, file[at] ^ 0x10)), code);
  }
}

// Runs the last sequence of the batch in chunks, each in a new stream that is handed the state.
function checkChunks(model, x, wholes, steps) {
  const lastOf = (array) => array.subarray((array.length / BATCH) * (BATCH - 1));
  const width = model.inputs[0].width;
  let state = model.stream().readState();
  for (let first = 0; first < STEPS; first += steps) {
    const stream = model.stream();
    stream.writeState(state);
    const outputs = [stream.run(lastOf(x).subarray(first * width, (first + steps) * width))].flat();
    state = stream.readState();
    outputs.forEach((y, i) => {
      const start = (first / steps) * y.length;
      if (model.outputs[i].isSequence)
        checkClose(y, lastOf(wholes[i]).subarray(start, start + y.length));
      else if (first + steps === STEPS) checkClose(y, lastOf(wholes[i]));
    });
  }
}

// `data` is the input, and then Keras' outputs. The model without any halves its input.
export async function checkStored(load, { name, file, data }) {
  await checkDamage(load, file);
  const model = await load(file);
  const length = BATCH * STEPS * model.inputs[0].width;
  const x = data?.subarray(0, length) ?? Float32Array.from({ length }, (_, i) => Math.sin(i));
  const wholes = [model.run(x, { batch: BATCH })].flat();
  checkClose(
    wholes.flatMap((y) => [...y]),
    data?.subarray(length) ?? x.map((number) => number / 2),
  );
  if (name === "whole") return checkRefused(() => model.stream(), "CANNOT_STREAM", "cannot stream");
  for (const multiples of [1, 2]) checkChunks(model, x, wholes, multiples * model.stepMultiple);
}
