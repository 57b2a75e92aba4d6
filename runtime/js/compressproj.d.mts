/**
 * The numbers of a port, with the last index running fastest. A sequence is `[batch][steps][width]`,
 * and anything else `[batch][width]`.
 */
export type Numbers = Float32Array | Int32Array | Uint8Array;

/** One array if there is one port. Otherwise an array of them, in the order of the ports. */
export type Arrays = Numbers | readonly Numbers[];

/** The bytes of a file, or its URL. In Node, a path will do too. */
export type Source = Uint8Array | ArrayBuffer | URL | string;

/** A port is an input or an output. */
export interface Port {
  readonly name: string;
  /** Its numbers are in a `Float32Array`, an `Int32Array`, or a `Uint8Array` of 0 and 1. */
  readonly type: "float32" | "int32" | "bool";
  readonly isSequence: boolean;
  /** The sizes of the axes after the batch and the steps. */
  readonly shape: readonly number[];
  /** The product of those sizes. */
  readonly width: number;
}

/** What every function here throws. The codes are those of the C library, without `CPRT_`. */
export interface Failure extends Error {
  code:
    | "BAD_ARGUMENT"
    | "CANNOT_READ"
    | "BAD_FILE"
    | "NEWER_FILE"
    | "CANNOT_STREAM"
    | "OUT_OF_MEMORY";
}

/**
 * Loads a file that `cp.export(model, "model.cprt")` wrote.
 *
 * The first call also loads `compressproj.wasm`, from beside this module or else from `wasm`. An
 * AudioWorklet cannot fetch, so it needs the bytes of both files.
 *
 * `Outputs` tells TypeScript what the model returns, such as `[Float32Array, Int32Array]`.
 */
export function load<Outputs extends Arrays = Float32Array>(
  source: Source,
  options?: { wasm?: Source },
): Promise<Model<Outputs>>;

export interface Model<Outputs extends Arrays = Float32Array> {
  readonly inputs: readonly Port[];
  readonly outputs: readonly Port[];
  /** A stream takes a multiple of this many steps. It is 1 unless the model has strides in time. */
  readonly stepMultiple: number;

  /** Runs whole sequences from their start, and keeps no state. `batch` is 1 unless it is given. */
  run(inputs: Arrays, options?: { batch?: number }): Outputs;

  /** Makes a stream of `batch` sequences, or of one. It throws if the model looks ahead in time. */
  stream(options?: { batch?: number }): Stream<Outputs>;

  /** Frees the memory now, and not once the model is garbage. Its streams stay valid. */
  free(): void;
}

/** A stream runs a model a few steps at a time, and carries the state from call to call. */
export interface Stream<Outputs extends Arrays = Float32Array> {
  /**
   * Runs the next steps, as many as the inputs hold. A call that throws leaves the state as it was.
   *
   * The results go into `outputs`, or else into new arrays. With `outputs`, a call of as many steps
   * as the last one makes no garbage.
   */
  run(inputs: Arrays, outputs?: Outputs): Outputs;

  /** Returns to the start of a sequence: in one row of the batch, or else in all. */
  reset(row?: number): void;

  /** Returns a copy of all that the stream carries, as `[batch][size]`. Zeros are a start. */
  readState(): Float32Array;

  /** Goes on from a state that a stream of the same model and batch gave. */
  writeState(state: Float32Array): void;

  /** Frees the memory now, and not once the stream is garbage. */
  free(): void;
}
