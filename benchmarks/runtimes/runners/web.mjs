// Carries out a job on onnxruntime-web's WebAssembly backend. engines.py describes the job and the result.
import fs, { readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";

// A WebAssembly build has no files, so its profiler prints, which under node it does with writeSync.
let printed = [];
const write = fs.writeSync;
fs.writeSync = (file, text, ...more) => (file === 1 ? printed.push(text) : write(file, text, ...more));
// The profiler reads this clock. In CPU time, it leaves out what other processes take.
const cpuMilliseconds = ({ user, system } = process.cpuUsage()) => (user + system) / 1e3;
performance.now = () => cpuMilliseconds();

const [modules, folder] = process.argv.slice(2);
const ort = createRequire(join(modules, "any.js"))("onnxruntime-web");
ort.env.wasm.numThreads = 1;
const job = JSON.parse(readFileSync(join(folder, "job.json")));
const ARRAYS = {
  float32: Float32Array, float64: Float64Array, int64: BigInt64Array, int32: Int32Array,
  int8: Int8Array, uint8: Uint8Array, bool: Uint8Array,
};

let stored = 0;
const each = (named, convert) => Object.fromEntries(Object.keys(named).map((name) => [name, convert(named[name])]));

function load({ file, dtype, shape }) {
  return new ort.Tensor(dtype, new ARRAYS[dtype](new Uint8Array(readFileSync(join(folder, file))).buffer), shape);
}

function store(tensor) {
  const file = `output-${stored++}`;
  writeFileSync(join(folder, file), tensor.data);
  return { file, dtype: tensor.type, shape: tensor.dims };
}

async function turn(session, feeds) {
  const start = cpuMilliseconds();
  for (let passes = 1; ; passes++) {
    for (const feed of feeds) await session.run(feed);
    const spent = cpuMilliseconds() - start;
    if (spent >= 1e3 * job.seconds) return (1e6 * spent) / (passes * feeds.length);
  }
}

async function profile(session, feed) {
  for (let run = 0; run < job.profiled; run++) await session.run(feed);
  printed = [];
  session.endProfiling();
  const best = new Map();
  for (const { cat, name, dur, args } of JSON.parse(printed.join(""))) {
    if (cat !== "Node" || !name.endsWith("_kernel_time") || best.get(name)?.ns <= 1e3 * dur) continue;
    best.set(name, { node: name.replace(/_kernel_time$/, ""), op: args.op_name, ns: 1e3 * dur });
  }
  return [...best.values()];
}

const results = [], timed = [];
for (const model of job.models) {
  const result = { outputs: [], costs: [], kernels: [] }, feeds = model.feeds.map((feed) => each(feed, load));
  results.push(result);
  try {
    const options = { enableProfiling: job.profiled > 0, logSeverityLevel: 4 };
    const session = await ort.InferenceSession.create(readFileSync(model.path), options);
    for (const feed of feeds) result.outputs.push(each(await session.run(feed), store));
    if (job.profiled) result.kernels = await profile(session, feeds[0]);
    if (job.rounds) timed.push([result, session, feeds.slice(0, job.timed)]);
    else await session.release();
  } catch (error) {
    result.error = String(error.message ?? error);
  }
}
for (let round = 0; round < job.rounds; round++) {
  for (const [result, session, feeds] of timed) result.costs.push(await turn(session, feeds));
}
writeFileSync(join(folder, "result.json"), JSON.stringify({ version: `onnxruntime-web ${ort.env.versions.web}`, results }));
