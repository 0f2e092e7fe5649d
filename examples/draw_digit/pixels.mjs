// Turns pen strokes into an image like MNIST's. A stroke is a list of [x, y] points, in any unit.

export const SIDE = 28;
// MNIST's ink fits a box of 20 pixels, and is moved by whole pixels until its centre of mass lies
// in pixel 14, counting from 0.
const BOX = 20;
const CENTRE = 14;
// In pixels of the image, so small and large drawings look alike. It gives about as much ink as
// MNIST's digits have.
const PEN_WIDTH = 2.5;

/** SIDE rows of SIDE pixels, from 0 for paper to 255 for ink. There must be at least one point. */
export function toPixels(strokes) {
  const fitted = fitToBox(strokes);
  const [dx, dy] = centreOfMass(rasterise(fitted)).map((at) => Math.round(CENTRE - at));
  return rasterise(mapPoints(fitted, ([x, y]) => [x + dx, y + dy]));
}

function mapPoints(strokes, move) {
  return strokes.map((stroke) => stroke.map(move));
}

/** Scales both axes alike, so that a 1 stays narrow. */
function fitToBox(strokes) {
  let [left, top, right, bottom] = [Infinity, Infinity, -Infinity, -Infinity];
  for (const [x, y] of strokes.flat()) {
    [left, right] = [Math.min(left, x), Math.max(right, x)];
    [top, bottom] = [Math.min(top, y), Math.max(bottom, y)];
  }
  const size = Math.max(right - left, bottom - top) || 1; // a dot has no size
  const scale = (BOX - PEN_WIDTH) / size;
  const middle = (SIDE - 1) / 2;
  return mapPoints(strokes, ([x, y]) => [
    middle + (x - (left + right) / 2) * scale,
    middle + (y - (top + bottom) / 2) * scale,
  ]);
}

/** A canvas could do this, but browsers that resist fingerprinting falsify a canvas's pixels. */
function rasterise(strokes) {
  const pixels = new Uint8Array(SIDE * SIDE);
  for (const stroke of strokes) {
    stroke.forEach((point, i) => drawSegment(pixels, stroke[i - 1] ?? point, point));
  }
  return pixels;
}

/** Anti-aliased: the ink fades over one pixel at the pen's edge. */
function drawSegment(pixels, from, to) {
  const reach = (PEN_WIDTH + 1) / 2;
  const [[left, right], [top, bottom]] = [0, 1].map((axis) => [
    Math.max(Math.ceil(Math.min(from[axis], to[axis]) - reach), 0),
    Math.min(Math.floor(Math.max(from[axis], to[axis]) + reach), SIDE - 1),
  ]);
  for (let y = top; y <= bottom; y++) {
    for (let x = left; x <= right; x++) {
      const ink = Math.round(255 * clamp(reach - distanceToSegment(x, y, from, to)));
      pixels[y * SIDE + x] = Math.max(pixels[y * SIDE + x], ink);
    }
  }
}

function distanceToSegment(x, y, [x0, y0], [x1, y1]) {
  const [dx, dy] = [x1 - x0, y1 - y0];
  const along = clamp(((x - x0) * dx + (y - y0) * dy) / (dx * dx + dy * dy || 1));
  return Math.hypot(x - x0 - along * dx, y - y0 - along * dy);
}

function clamp(fraction) {
  return Math.min(Math.max(fraction, 0), 1);
}

function centreOfMass(pixels) {
  let [x, y, mass] = [0, 0, 0];
  pixels.forEach((ink, i) => {
    x += ink * (i % SIDE);
    y += ink * Math.floor(i / SIDE);
    mass += ink;
  });
  return [x / mass, y / mass];
}
