// What Emscripten's loader gives to interface.js. cmake/javascript.cmake asks for it.

interface Library {
  /** The functions of C. Each pointer is a number. */
  [name: `_${string}`]: (...numbers: number[]) => number;
  /** All the memory. A new array takes its place whenever that grows. */
  HEAPU8: Uint8Array<ArrayBuffer>;
  UTF8ToString(address: number): string;
}

declare function instantiate(options: {
  wasmBinary: Uint8Array;
  locateFile(name: string): string;
}): Promise<Library>;
