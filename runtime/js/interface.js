// The runtime's interface for JavaScript, over that for C. compressproj.d.mts documents it.
// The build puts this file after Emscripten's loader, which defines `instantiate`.

/** @import { Arrays, Failure, Numbers, Port, Source } from "./compressproj.mjs" */
/** @import * as declared from "./compressproj.mjs" */

/** @type {Failure["code"][]} In the order of cprt_result, after CPRT_OK. */
const CODES = [
  "BAD_ARGUMENT",
  "CANNOT_READ",
  "BAD_FILE",
  "NEWER_FILE",
  "CANNOT_STREAM",
  "OUT_OF_MEMORY",
];

/** In the order of cprt_type. */
const ARRAY_OF = { float32: Float32Array, int32: Int32Array, bool: Uint8Array };

const WORD = 4; // The bytes of a pointer, a size_t, an int or a float.
const LIMIT = 2 ** 31; // Every size and address is below this.

/** @type {Library} The C library. All models share it, and its memory. */
let c;
/** @type {Promise<Library> | undefined} */
let starting;

// ---- Loading ----

/**
 * @param {Source} source
 * @param {{ wasm?: Source }} options
 */
export async function load(source, { wasm } = {}) {
  const bytes = await bytesOf(source);
  starting ??= start(wasm).catch((cause) => {
    starting = undefined; // A later call may name a file that works.
    throw failure(
      "CANNOT_READ",
      `Cannot start compressproj.wasm. Give load the option wasm, with that file's URL or, in an AudioWorklet, its bytes. The cause: ${cause.message}`,
    );
  });
  c = await starting;
  return withMemory(WORD + bytes.length, (model) => {
    c.HEAPU8.set(bytes, model + WORD);
    check(c._cprt_load_memory(model + WORD, bytes.length, model));
    return new Model(wordsAt(model, 1)[0]);
  });
}

/** @param {Source} wasm */
async function start(wasm = new URL("./compressproj.wasm", import.meta.url)) {
  // Without locateFile, the loader would make a URL, which an AudioWorklet cannot.
  return instantiate({ wasmBinary: await bytesOf(wasm), locateFile: String });
}

/**
 * @param {Source} source
 * @returns {Promise<Uint8Array>}
 */
async function bytesOf(source) {
  const kind = kindOf(source);
  if (kind === "Uint8Array") return /** @type {Uint8Array} */ (source);
  if (kind === "ArrayBuffer") return new Uint8Array(/** @type {ArrayBuffer} */ (source));
  if (kind !== "URL" && kind !== "String") {
    throw badArgument(`A file must be a Uint8Array, an ArrayBuffer or a URL, got ${kind}.`);
  }
  const name = String(source);
  try {
    // Node's fetch reads no files. Unlike an import of node:fs, this gives a bundler no trouble.
    const files = globalThis.process?.getBuiltinModule?.("node:fs/promises");
    if (files && !/^(https?|data|blob):/.test(name)) {
      return await files.readFile(name.startsWith("file:") ? new URL(name) : name);
    }
    const response = await fetch(name);
    if (!response.ok) throw new Error(`the server answered ${response.status}`);
    return new Uint8Array(await response.arrayBuffer());
  } catch (cause) {
    throw failure("CANNOT_READ", `Cannot read ${name}: ${/** @type {Error} */ (cause).message}.`);
  }
}

// ---- Errors ----

/**
 * @param {Failure["code"]} code
 * @param {string} message
 */
function failure(code, message) {
  return Object.assign(new Error(message), { code });
}

/** @param {string} message */
function badArgument(message) {
  return failure("BAD_ARGUMENT", message);
}

/** @param {number} result A cprt_result. */
function check(result) {
  if (result) throw failure(CODES[result - 1], c.UTF8ToString(c._cprt_last_error()));
}

/**
 * WebAssembly would turn any value into some whole number.
 * @param {string} name
 * @param {number} value
 * @param {number} least
 */
function checkWhole(name, value, least) {
  if (Number.isInteger(value) && value >= least && value < LIMIT) return;
  throw badArgument(`${name} must be a whole number from ${least} to ${LIMIT - 1}, got ${value}.`);
}

/**
 * Unlike instanceof, this also knows an array from another frame or sandbox.
 * @param {any} value
 * @returns {string}
 */
function kindOf(value) {
  return value?.[Symbol.toStringTag] ?? Object.prototype.toString.call(value).slice(8, -1);
}

// ---- The C library's memory ----

/** @param {number} bytes */
function allocate(bytes) {
  const address = bytes < LIMIT ? c._malloc(bytes) : 0;
  if (address) return address;
  throw failure(
    "OUT_OF_MEMORY",
    `There is no room for ${bytes} more bytes. All models and streams share 2 GB, so free some, or use smaller sizes.`,
  );
}

/**
 * @template T
 * @param {number} bytes
 * @param {(address: number) => T} use
 */
function withMemory(bytes, use) {
  const address = allocate(bytes);
  try {
    return use(address);
  } finally {
    c._free(address);
  }
}

/**
 * Like any view of the memory, this is valid only until the memory grows.
 * @param {number} address
 * @param {number} count
 */
function wordsAt(address, count) {
  return new Uint32Array(c.HEAPU8.buffer, address, count);
}

/** @type {FinalizationRegistry<() => void>} */
const garbage = new FinalizationRegistry((release) => release());

/** Holds something of the C library's, until it is freed or becomes garbage. */
class Owner {
  #address;
  #release;

  /**
   * @param {number} address
   * @param {(address: number) => void} release
   */
  constructor(address, release) {
    this.#address = address;
    this.#release = release.bind(null, address);
    garbage.register(this, this.#release, this);
  }

  get address() {
    if (this.#address) return this.#address;
    throw badArgument("This model or stream has been freed. Make a new one.");
  }

  free() {
    if (garbage.unregister(this)) this.#release();
    this.#address = 0;
  }
}

// ---- Arrays ----

/**
 * Returns the array of one port, if it is of that port's type.
 * @param {Arrays} arrays
 * @param {readonly Port[]} ports
 * @param {number} index
 * @returns {Numbers}
 */
function arrayOf(arrays, ports, index) {
  const listed = Array.isArray(arrays) && typeof arrays[0] !== "number";
  const count = listed ? arrays.length : 1;
  if (count !== ports.length) {
    const names = ports.map((port) => port.name).join(", ");
    throw badArgument(`Give an array for each of [${names}], got ${count}.`);
  }
  const array = listed ? arrays[index] : arrays;
  const wanted = ARRAY_OF[ports[index].type].name;
  if (kindOf(array) === wanted) return array;
  throw badArgument(
    `'${ports[index].name}' takes a ${wanted}, got ${kindOf(array)}. Convert it with ${wanted}.from.`,
  );
}

/**
 * Returns the steps that the array of one input holds.
 * @param {Arrays} arrays
 * @param {readonly Port[]} ports
 * @param {number} index
 * @param {number} batch
 */
function stepsOf(arrays, ports, index, batch) {
  const { name, width, isSequence } = ports[index];
  const { length } = arrayOf(arrays, ports, index);
  if (!isSequence) return 1;
  if (length % (batch * width) === 0) return length / (batch * width);
  throw badArgument(`'${name}' takes ${batch} × steps × ${width} numbers, got ${length}.`);
}

/** The arrays of some ports, in the C library's memory. They follow a table of their addresses. */
class Copies extends Owner {
  #ports;
  #lengths;
  /** @type {Numbers[]} */
  #views = [];
  /** @type {Uint8Array | undefined} The memory, as it was when the views were made. */
  #viewed;

  /**
   * @param {readonly Port[]} ports
   * @param {number} batch
   * @param {number[]} steps Those of each port.
   */
  constructor(ports, batch, steps) {
    const lengths = ports.map((port, i) => batch * (port.isSequence ? steps[i] : 1) * port.width);
    let words = ports.length;
    const starts = lengths.map((length) => {
      words += length;
      return words - length;
    });
    super(allocate(WORD * words), c._free);
    wordsAt(this.address, ports.length).set(starts.map((start) => this.address + WORD * start));
    this.#ports = ports;
    this.#lengths = lengths;
  }

  /** @param {Arrays} arrays */
  check(arrays) {
    for (let i = 0; i < this.#ports.length; i++) {
      const { length } = arrayOf(arrays, this.#ports, i);
      if (length === this.#lengths[i]) continue;
      throw badArgument(
        `In this call, '${this.#ports[i].name}' takes ${this.#lengths[i]} numbers, got ${length}.`,
      );
    }
  }

  /** @param {Arrays} arrays */
  write(arrays) {
    this.check(arrays);
    for (let i = 0; i < this.#ports.length; i++) this.#view(i).set(arrayOf(arrays, this.#ports, i));
  }

  /** @param {Arrays} arrays They must have passed `check`. */
  readInto(arrays) {
    for (let i = 0; i < this.#ports.length; i++) arrayOf(arrays, this.#ports, i).set(this.#view(i));
    return arrays;
  }

  read() {
    const arrays = this.#ports.map((_, i) => this.#view(i).slice());
    return arrays.length === 1 ? arrays[0] : arrays;
  }

  /** @param {number} index */
  #view(index) {
    if (this.#viewed !== c.HEAPU8) this.#makeViews();
    return this.#views[index];
  }

  #makeViews() {
    const addresses = wordsAt(this.address, this.#ports.length);
    this.#views = this.#ports.map(
      (port, i) => new ARRAY_OF[port.type](c.HEAPU8.buffer, addresses[i], this.#lengths[i]),
    );
    this.#viewed = c.HEAPU8;
  }
}

// ---- Models and streams ----

/**
 * @param {number} count
 * @param {(index: number) => number} addressOf That of a cprt_port.
 * @returns {readonly Port[]}
 */
function portsOf(count, addressOf) {
  const ports = Array.from({ length: count }, (_, index) => {
    const [name, type, isSequence, , rank, shape, width] = wordsAt(addressOf(index), 7);
    return Object.freeze({
      name: c.UTF8ToString(name),
      type: /** @type {Port["type"]} */ (Object.keys(ARRAY_OF)[type]),
      isSequence: isSequence !== 0,
      shape: [...wordsAt(shape, rank)],
      width,
    });
  });
  return Object.freeze(ports);
}

/** @param {{ batch?: number }} options */
function batchOf(options) {
  if (kindOf(options) !== "Object")
    throw badArgument(`The options are like { batch: 2 }, got ${kindOf(options)}.`);
  const { batch = 1 } = options;
  checkWhole("batch", batch, 1);
  return batch;
}

/** @implements {declared.Model<Arrays>} */
class Model extends Owner {
  /** @param {number} model */
  constructor(model) {
    super(model, c._cprt_model_free);
    this.inputs = portsOf(c._cprt_input_count(model), (i) => c._cprt_input(model, i));
    this.outputs = portsOf(c._cprt_output_count(model), (i) => c._cprt_output(model, i));
    this.stepMultiple = c._cprt_step_multiple(model);
  }

  /** @param {Arrays} inputs */
  run(inputs, options = {}) {
    const batch = batchOf(options);
    const steps = this.inputs.map((_, i) => stepsOf(inputs, this.inputs, i, batch));
    // This holds a cprt_sizes, the inputs' steps, the bytes of scratch, and the outputs' steps.
    return withMemory(WORD * (4 + steps.length + this.outputs.length), (sizes) => {
      const measured = sizes + WORD * (3 + steps.length);
      wordsAt(sizes, 3 + steps.length).set([batch, sizes + 3 * WORD, 1, ...steps]);
      check(c._cprt_measure(this.address, sizes, measured + WORD, measured));
      const [bytes, ...outputSteps] = wordsAt(measured, 1 + this.outputs.length);
      let given, made;
      try {
        given = new Copies(this.inputs, batch, steps);
        made = new Copies(this.outputs, batch, outputSteps);
        given.write(inputs);
        const run = c._cprt_run.bind(null, this.address, sizes, given.address, made.address);
        check(withMemory(bytes, (scratch) => run(scratch, bytes)));
        return made.read();
      } finally {
        given?.free();
        made?.free();
      }
    });
  }

  stream(options = {}) {
    const batch = batchOf(options);
    return withMemory(WORD, (stream) => {
      check(c._cprt_stream_create(this.address, batch, 1, stream));
      return new Stream(wordsAt(stream, 1)[0], this, batch);
    });
  }
}

/** @implements {declared.Stream<Arrays>} */
class Stream extends Owner {
  #model;
  #batch;
  #stateLength;
  #pacer; // The input whose array gives the steps of a call.
  #rates; // The steps that each output has for one stepMultiple.
  /** @type {{ steps: number, given: Copies, made: Copies } | undefined} For the last call's steps. */
  #copies;

  /**
   * @param {number} stream
   * @param {Model} model
   * @param {number} batch
   */
  constructor(stream, model, batch) {
    super(stream, c._cprt_stream_free);
    this.#model = model;
    this.#batch = batch;
    this.#stateLength = batch * c._cprt_state_size(model.address);
    this.#pacer = Math.max(
      0,
      model.inputs.findIndex((port) => port.isSequence),
    );
    this.#rates = model.outputs.map((_, i) =>
      c._cprt_stream_output_steps(model.address, i, model.stepMultiple),
    );
  }

  /**
   * @param {Arrays} inputs
   * @param {Arrays} [outputs]
   */
  run(inputs, outputs) {
    const stream = this.address;
    const steps = stepsOf(inputs, this.#model.inputs, this.#pacer, this.#batch);
    const { given, made } = this.#copies?.steps === steps ? this.#copies : this.#resize(steps);
    given.write(inputs);
    if (outputs) made.check(outputs);
    check(c._cprt_stream_run(stream, steps, given.address, made.address));
    return outputs ? made.readInto(outputs) : made.read();
  }

  /** @param {number} [row] */
  reset(row) {
    if (row === undefined) return check(c._cprt_stream_reset(this.address));
    checkWhole("row", row, 0);
    check(c._cprt_stream_reset_row(this.address, row));
  }

  readState() {
    const length = this.#stateLength;
    return withMemory(WORD * length, (state) => {
      check(c._cprt_stream_read_state(this.address, state, length));
      return new Float32Array(c.HEAPU8.buffer, state, length).slice();
    });
  }

  /** @param {Float32Array} state */
  writeState(state) {
    if (kindOf(state) !== "Float32Array")
      throw badArgument(`A state is a Float32Array, got ${kindOf(state)}.`);
    withMemory(state.byteLength, (copy) => {
      new Float32Array(c.HEAPU8.buffer, copy, state.length).set(state);
      check(c._cprt_stream_write_state(this.address, copy, state.length));
    });
  }

  free() {
    super.free();
    this.#freeCopies();
  }

  /** @param {number} steps */
  #resize(steps) {
    this.#freeCopies();
    const { inputs, outputs, stepMultiple } = this.#model;
    const multiples = Math.ceil(steps / stepMultiple); // The C library refuses a part of one.
    this.#copies = {
      steps,
      given: new Copies(
        inputs,
        this.#batch,
        inputs.map(() => steps),
      ),
      made: new Copies(
        outputs,
        this.#batch,
        this.#rates.map((rate) => rate * multiples),
      ),
    };
    return this.#copies;
  }

  #freeCopies() {
    this.#copies?.given.free();
    this.#copies?.made.free();
    this.#copies = undefined;
  }
}
