// A Node entrant's process, which answers `entrants.Child` as timer.c does.
//
//     node timer.mjs INPUT-FILE INPUT-SHAPE singe MODULE
//     node timer.mjs INPUT-FILE INPUT-SHAPE onnxruntime-web PACKAGE-FOLDER GRAPH

import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const BURST_SECONDS = 1e-3;
// Node optimizes JavaScript and WebAssembly only once they have run for a while.
const WARM_UP_SECONDS = 2;

// Each gives a function that calls its model this many times, and gives the last output.
const entrants = {
  async singe(input, _, module) {
    const { load } = await import(pathToFileURL(module));
    const model = await load();
    return (calls) => {
      let output;
      for (let i = 0; i < calls; i++) output = model.run(input);
      return output;
    };
  },

  async "onnxruntime-web"(input, shape, folder, graph) {
    const require = createRequire(`${folder}/package.json`);
    const ort = require("onnxruntime-web");
    ort.env.wasm.numThreads = 1;
    ort.env.wasm.simd = true;
    const options = { executionProviders: ["wasm"], graphOptimizationLevel: "all" };
    const session = await ort.InferenceSession.create(readFileSync(graph), options);
    // The output is not preallocated: this backend accepts one, but leaves it unwritten.
    const feeds = { input: new ort.Tensor("float32", input, shape) };
    return async (calls) => {
      let results;
      for (let i = 0; i < calls; i++) results = await session.run(feeds);
      return results.output.data;
    };
  },
};

const [file, shape, entrant, ...rest] = process.argv.slice(2);
const input = new Float32Array(new Uint8Array(readFileSync(file)).buffer);
const repeat = await entrants[entrant](input, shape.split(",").map(Number), ...rest);
const now = () => performance.now() / 1000;

async function burst(calls) {
  const start = now();
  await repeat(calls);
  return now() - start;
}

const requests = {
  async time_steps({ steps, seconds }) {
    let calls = 1;
    while ((await burst(calls)) < BURST_SECONDS) calls *= 2;
    const times = [];
    const deadline = now() + seconds;
    while (times.length < steps || now() < deadline) times.push((await burst(calls)) / calls);
    return { median: times.sort((a, b) => a - b)[times.length >> 1] };
  },

  async output_bytes() {
    const { buffer, byteOffset, byteLength } = await repeat(1);
    return [...new Uint8Array(buffer, byteOffset, byteLength)];
  },
};

await requests.time_steps({ steps: 1, seconds: WARM_UP_SECONDS });
for await (const line of createInterface({ input: process.stdin })) {
  const [request, argument] = JSON.parse(line);
  console.log(JSON.stringify(await requests[request](argument)));
}
