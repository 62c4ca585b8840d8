// The timing half of web.py. It writes the export's outputs and report.json into the task's folder.
import { readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { runInThisContext } from "node:vm";

const { folder, file, peers, rounds, ports } = JSON.parse(process.argv[2]);
const WARM_UP_ROUNDS = 2; // V8 optimizes WebAssembly in the background
const TURN_MILLISECONDS = 150;
const requirePeer = createRequire(join(peers, "package.json"));

function typedArray(dtype, path) {
  const prefix = dtype.endsWith("int64") ? "Big" : "";
  const kind = globalThis[`${prefix}${dtype[0].toUpperCase()}${dtype.slice(1)}Array`];
  return new kind(Uint8Array.from(readFileSync(path)).buffer);
}

const tensors = ports.map((port, number) => ({ ...port, data: typedArray(port.dtype, join(folder, `input${number}`)) }));
const byName = (make) => Object.fromEntries(tensors.map((tensor) => [tensor.name, make(tensor)]));

async function openOnnxRuntime() {
  const ort = requirePeer("onnxruntime-web");
  ort.env.wasm.numThreads = 1;
  const session = await ort.InferenceSession.create(readFileSync(file), { logSeverityLevel: 3 });
  const feed = byName(({ dtype, data, shape }) => new ort.Tensor(dtype, data, shape));
  return () => session.run(feed);
}

async function openLiteRt() {
  // LiteRT.js loads its script as a web worker does, and that script then looks for CommonJS's globals.
  const root = join(peers, "node_modules/@litertjs/core");
  globalThis.self = globalThis;
  globalThis.require = requirePeer;
  globalThis.__dirname = join(root, "wasm");
  globalThis.importScripts = (path) => runInThisContext(readFileSync((globalThis.__filename = path), "utf8"));
  const litert = await import(pathToFileURL(join(root, "dist/index.js")));
  await litert.loadLiteRt(join(root, "wasm/"));
  const compiled = await litert.loadAndCompile(Uint8Array.from(readFileSync(file)), { accelerator: "wasm" });
  const inputs = tensors.map(({ data, shape }) => new litert.Tensor(data, shape));
  return async () => {
    for (const output of await compiled.run(inputs)) output.delete();
  };
}

async function medianSeconds(run) {
  const times = [];
  for (const deadline = performance.now() + TURN_MILLISECONDS; times.length < 3 || performance.now() < deadline; ) {
    const start = performance.now();
    await run();
    times.push(performance.now() - start);
  }
  return times.sort((a, b) => a - b)[times.length >> 1] / 1000;
}

const { default: load } = await import(pathToFileURL(join(folder, "model.mjs")));
const model = await load();
const feed = byName(({ data, shape }) => ({ data, shape }));
const results = model.run(feed);
model.outputs.forEach(({ name }, number) => writeFileSync(join(folder, `output${number}`), results[name].data));

const engines = { ours: () => model.run(feed), peer: await (file.endsWith(".onnx") ? openOnnxRuntime() : openLiteRt()) };
const report = { weights: model.weightBytes, ours: [], peer: [] };
for (let round = -WARM_UP_ROUNDS; round < rounds; round++) {
  for (const [name, run] of Object.entries(engines)) {
    const seconds = await medianSeconds(run);
    if (round >= 0) report[name].push(seconds);
  }
}
writeFileSync(join(folder, "report.json"), JSON.stringify(report));
process.exit(); // a peer may keep the event loop alive
