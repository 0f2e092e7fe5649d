const TYPES = {
  float32: Float32Array, float64: Float64Array, bool: Uint8Array, uint8: Uint8Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
};
const ALIGNMENT = 64;
const PAGE = 65536;

/** Loads the model from a URL, from its bytes or from a WebAssembly.Module. */
export async function load(source = new URL(MODEL.file, import.meta.url)) {
  if (typeof source === "string" || source instanceof URL) source = await read(source);
  const module = source instanceof WebAssembly.Module ? source : await WebAssembly.compile(source);
  const [digest] = WebAssembly.Module.customSections(module, "digest");
  if (new TextDecoder().decode(digest) !== MODEL.digest) {
    throw new Error(`${MODEL.file} is from another export than the module that loads it.`);
  }
  const { run: call, memory, __heap_base: start } = (await WebAssembly.instantiate(module)).exports;

  const ports = [...MODEL.inputs, ...MODEL.outputs];
  const lengths = ports.map(({ shape }) => shape.reduce((a, b) => a * b, 1));
  const addresses = [start.value];
  ports.forEach(({ dtype }, n) => {
    const end = addresses[n] + lengths[n] * TYPES[dtype].BYTES_PER_ELEMENT;
    addresses.push(Math.ceil(end / ALIGNMENT) * ALIGNMENT);
  });
  const lacking = addresses.at(-1) + MODEL.workspace - memory.buffer.byteLength;
  memory.grow(Math.ceil(Math.max(lacking, 0) / PAGE));
  const views = ports.map(({ dtype }, n) => new TYPES[dtype](memory.buffer, addresses[n], lengths[n]));
  const inputs = views.slice(0, MODEL.inputs.length);
  const outputs = views.slice(MODEL.inputs.length);

  function run(...arrays) {
    if (arrays.length !== inputs.length) {
      const names = MODEL.inputs.map(({ name }) => name).join(", ");
      throw new TypeError(`run takes ${inputs.length} arrays (${names}), got ${arrays.length}.`);
    }
    for (let n = 0; n < inputs.length; n++) {
      check(arrays[n], inputs[n], MODEL.inputs[n]);
      inputs[n].set(arrays[n]);
    }
    const code = call(...addresses);
    if (code) throw Object.assign(new RangeError(MODEL.failures[code - 1]), { code });
    return outputs.length === 1 ? outputs[0].slice() : outputs.map((view) => view.slice());
  }
  return { ...MODEL.labels, inputs: MODEL.inputs, outputs: MODEL.outputs, run };
}

function check(array, view, { name, shape }) {
  // By name, since an array from another frame is an instance of another class.
  const kind = array?.[Symbol.toStringTag], wanted = view[Symbol.toStringTag];
  if (kind !== wanted && !(kind === "Uint8ClampedArray" && wanted === "Uint8Array")) {
    const given = kind ?? (Array.isArray(array) ? "Array" : typeof array);
    throw new TypeError(`The input ${name} must be of type ${wanted}, got ${given}.`);
  }
  if (array.length !== view.length) {
    throw new RangeError(
      `The input ${name} must have ${view.length} elements (shape [${shape.join(", ")}]), got ${array.length}.`,
    );
  }
}

async function read(source) {
  const isOnDisk = !/^(https?|data|blob):/i.test(source);
  if (isOnDisk && globalThis.process?.versions?.node) {
    // In a variable, so that bundlers for browsers leave it alone.
    const files = "node:fs/promises";
    const { readFile } = await import(/* webpackIgnore: true */ /* @vite-ignore */ files);
    return readFile(/^file:/i.test(source) ? new URL(source) : source);
  }
  const response = await fetch(source);
  if (!response.ok) throw new Error(`Cannot load ${source}: HTTP status ${response.status}.`);
  return response.arrayBuffer();
}
