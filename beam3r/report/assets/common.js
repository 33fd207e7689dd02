// The content, what the reader has chosen, and small helpers. Text enters the page through text nodes only.

const byId = (id) => document.getElementById(id);
const content = JSON.parse(byId("content").textContent);
const volumes = {};
const labelVolumes = []; // structures that overlap lie in different ones
const state = { mode: "dose", cursorMm: [0, 0, 0], shown: new Map() }; // shown: a structure's code to its colour

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const along = (point, direction, distance) => point.map((value, axis) => value + distance * direction[axis]);
const css = (rgb) => `rgb(${rgb.join(" ")})`;

// The lowest and highest coordinate that the slices cover, for x, y and z.
const extentMm = content.scan.axes.map((axis) => [-0.5, axis.count - 0.5].map((n) => axis.first_mm + n * axis.step_mm));

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function swatch(rgb) {
  const node = element("span", { className: "swatch" });
  node.style.background = css(rgb);
  return node;
}

// One unit and one precision for the whole page. A beam of weight 1 gives far less than a gray.
const [doseUnit, unitGy] = content.level_gy >= 0.5 ? ["Gy", 1] : content.level_gy >= 5e-4 ? ["mGy", 1e-3] : ["µGy", 1e-6];
const doseDecimals = clamp(3 - Math.floor(Math.log10(content.level_gy / unitGy)), 0, 12);
const doseNumber = (gy) => (gy === null ? "n/a" : (gy / unitGy).toFixed(doseDecimals));
const doseText = (gy) => `${doseNumber(gy)} ${doseUnit}`;
const signed = (text) => (text.startsWith("-") ? text : `+${text}`);

// Calls back with the canvas pixel under a click or a drag.
function onPoint(canvas, choose) {
  const handle = (event) => {
    if (event.buttons !== 1) return;
    const box = canvas.getBoundingClientRect();
    choose(((event.clientX - box.left) / box.width) * canvas.width, ((event.clientY - box.top) / box.height) * canvas.height);
  };
  canvas.addEventListener("pointerdown", handle);
  canvas.addEventListener("pointermove", handle);
}

// The patient's sides at the left, right, top and bottom edge, and a ruler.
function annotate(context, sides, pixelMm) {
  const { width, height } = context.canvas;
  Object.assign(context, { font: "16px system-ui, sans-serif", fillStyle: "#e6ebf2", textAlign: "center", textBaseline: "middle" });
  const places = [[14, height / 2], [width - 14, height / 2], [width / 2, 14], [width / 2, height - 14]];
  places.forEach((place, side) => context.fillText(sides[side], ...place));
  const rulerMm = roundStep((width * pixelMm) / 10);
  context.fillRect(14, height - 16, rulerMm / pixelMm, 2);
  context.fillText(`${rulerMm} mm`, 14 + rulerMm / pixelMm / 2, height - 28);
}

// The first of 1, 2 and 5 times a power of ten that reaches `least`.
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return Number((power * [1, 2, 5, 10].find((factor) => factor * power >= least * 0.999)).toPrecision(1));
}
