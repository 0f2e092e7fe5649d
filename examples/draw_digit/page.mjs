// Collects strokes from a mouse, a pen or a finger, and shows what the model makes of them.

import { load } from "model";
import { SIDE, toPixels } from "pixels";

const byId = (id) => document.getElementById(id);
const [pad, ink, preview, answer, status] = ["pad", "ink", "preview", "answer", "status"].map(byId);

const bytes = Uint8Array.from(atob(byId("wasm").textContent), (letter) => letter.charCodeAt(0));
const model = await load(bytes).catch((error) => {
  status.textContent = `This browser cannot run the model: ${error.message}`;
  throw error;
});
const bars = model.classes.map((name) => {
  const bar = byId("bar").content.firstElementChild.cloneNode(true);
  bar.querySelector(".name").textContent = name;
  return byId("bars").appendChild(bar);
});

let strokes = [];
let drawingPointer = null; // others are ignored meanwhile, such as a palm or a second finger

pad.addEventListener("pointerdown", (event) => {
  if (drawingPointer !== null || event.button !== 0) return;
  drawingPointer = event.pointerId;
  pad.setPointerCapture(drawingPointer);
  strokes.push([]);
  extendStroke(event);
});
pad.addEventListener("pointermove", (event) => {
  if (event.pointerId === drawingPointer) extendStroke(event);
});
for (const type of ["pointerup", "pointercancel"]) {
  pad.addEventListener(type, (event) => {
    if (event.pointerId !== drawingPointer) return;
    drawingPointer = null;
    // Only now, since a screen reader speaks each change of the status.
    const percent = document.querySelector(".best .percent").textContent;
    status.textContent = `Read as ${answer.textContent}, at ${percent}.`;
  });
}
byId("clear").addEventListener("click", clear);
addEventListener("keydown", (event) => {
  if (event.key === "Escape") clear();
});
clear();

function clear() {
  strokes = [];
  drawingPointer = null;
  status.textContent = "Nothing is drawn yet.";
  showStrokes();
  showPixels(new Uint8Array(SIDE * SIDE));
  showProbabilities(null);
}

function extendStroke({ clientX, clientY }) {
  // In the picture's own units, so that a drawing survives turning the phone.
  const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(ink.getScreenCTM().inverse());
  strokes.at(-1).push([x, y]);
  const pixels = toPixels(strokes);
  showStrokes();
  showPixels(pixels);
  showProbabilities(model.run(pixels));
}

function showStrokes() {
  // The first point comes twice, so that a tap leaves a dot.
  ink.setAttribute("d", strokes.map((stroke) => `M${stroke[0]}L${stroke.join(" ")}`).join(""));
}

function showPixels(pixels) {
  const image = new ImageData(SIDE, SIDE);
  pixels.forEach((grey, i) => image.data.set([grey, grey, grey, 255], 4 * i));
  preview.getContext("2d").putImageData(image, 0, 0);
}

function showProbabilities(probabilities) {
  const best = probabilities?.indexOf(Math.max(...probabilities));
  answer.textContent = model.classes[best] ?? "";
  bars.forEach((bar, i) => {
    const percent = 100 * (probabilities?.[i] ?? 0);
    bar.classList.toggle("best", i === best);
    bar.querySelector(".fill").style.height = `${percent}%`;
    bar.querySelector(".percent").textContent = probabilities ? `${Math.round(percent)}%` : "";
  });
}
