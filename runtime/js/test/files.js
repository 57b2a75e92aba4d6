// The stored models. .ci/javascript copies their folder to here.
import assert from "node:assert/strict";
import { existsSync, readdirSync, readFileSync } from "node:fs";

export function stored(name) {
  const [model, numbers] = [`stored/${name}.cprt`, `stored/${name}.f32`];
  const data = existsSync(numbers)
    ? new Float32Array(new Uint8Array(readFileSync(numbers)).buffer)
    : null;
  return { name, file: new Uint8Array(readFileSync(model)), data };
}

export const NAMES = readdirSync("stored").flatMap((file) => file.match(/.*(?=\.cprt$)/) ?? []);
assert.ok(NAMES.includes("int8"));
