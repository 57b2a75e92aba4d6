// The package's types let a right program through, and stop a wrong one.
import { type Failure, load } from "compressproj-runtime";

const x = new Float32Array(8);
const stream = (await load("model.cprt")).stream({ batch: 2 });
export const y: Float32Array = stream.run(x, x);
export const ids: Int32Array = (await load<[Float32Array, Int32Array]>("two.cprt")).run([x, x])[1];
export const code: Failure["code"] = "BAD_FILE";

// @ts-expect-error
stream.run([1, 2, 3]);
