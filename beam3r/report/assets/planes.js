// The three planes, as a radiologist sees them, and the values at the cursor where they cross.

const [PLANE_WIDTH, PLANE_HEIGHT] = [600, 500];
// The LPS axes that run across, down and through each picture. Down the screen is towards the feet, hence the sign.
const PLANES = [
  { name: "Axial", across: 0, down: 1, sign: 1, through: 2, sides: "RLAP" },
  { name: "Coronal", across: 0, down: 2, sign: -1, through: 1, sides: "RLSI" },
  { name: "Sagittal", across: 1, down: 2, sign: -1, through: 0, sides: "APSI" },
];
const view = { centreMm: [0, 0, 0], pixelMm: 1 };

function sliceOf(axis, mm) {
  const { first_mm: first, step_mm: step, count } = content.scan.axes[axis];
  return clamp(Math.round((mm - first) / step), 0, count - 1);
}

const sliceMm = (axis, slice) => content.scan.axes[axis].first_mm + slice * content.scan.axes[axis].step_mm;

function setUpPlanes() {
  for (const plane of PLANES) {
    const canvas = element("canvas", { width: PLANE_WIDTH, height: PLANE_HEIGHT });
    const last = content.scan.axes[plane.through].count - 1;
    plane.context = canvas.getContext("2d");
    plane.caption = element("small");
    plane.slider = element("input", { type: "range", min: 0, max: last, ariaLabel: `${plane.name} slice` });
    plane.hairs = ["vertical", "horizontal"].map((className) => element("i", { className }));
    plane.slider.oninput = () => moveCursor(state.cursorMm.with(plane.through, sliceMm(plane.through, plane.slider.valueAsNumber)));
    onPoint(canvas, (x, y) => moveCursor(pointOf(plane, x, y)));
    const viewport = element("div", { className: "viewport" }, canvas, ...plane.hairs);
    const caption = element("figcaption", {}, plane.name, plane.caption);
    byId("planes").append(element("figure", { id: plane.name.toLowerCase() }, caption, viewport, plane.slider));
  }

  for (const [mode, { title, needs }] of Object.entries(OVERLAYS)) {
    const onclick = () => {
      state.mode = mode;
      drawPlanes();
    };
    if (volumes[needs]) byId("modes").append(element("button", { value: mode, onclick }, title));
  }
  byId("modes").hidden = !volumes.reference;
  byId("window").append(...Object.keys(content.scan.windows).map((name) => new Option(name)));
  byId("range").append(...DIFFERENCE_RANGES_PERCENT.map((percent) => new Option(`±${percent} %`, percent)));
  byId("range").value = DIFFERENCE_RANGES_PERCENT.find((percent) => percent >= content.typical_difference_percent) ?? 100;
  byId("contour-choice").hidden = !labelVolumes.length;
  byId("isodose-choice").title = `At ${ISODOSE_SHARES.map((share) => Math.round(100 * share)).join(", ")} % of the 100 % level`;
  for (const id of ["window", "range", "opacity", "isodoses", "contours"]) byId(id).oninput = drawPlanes;
  byId("zoom").oninput = zoom;

  state.cursorMm = content.start_mm.map((mm, axis) => sliceMm(axis, sliceOf(axis, mm)));
  zoom();
}

// All three planes share one scale. Zooming in moves their centre from the image's towards the cursor.
function zoom() {
  const factor = byId("zoom").valueAsNumber, [x, y, z] = extentMm.map(([low, high]) => high - low);
  view.pixelMm = Math.max(Math.max(x, y) / PLANE_WIDTH, Math.max(y, z) / PLANE_HEIGHT) / factor;
  view.centreMm = extentMm.map(([low, high], axis) => state.cursorMm[axis] + ((low + high) / 2 - state.cursorMm[axis]) / factor ** 2);
  drawPlanes();
}

function pointOf(plane, x, y) {
  return state.cursorMm
    .with(plane.across, view.centreMm[plane.across] + (x - PLANE_WIDTH / 2) * view.pixelMm)
    .with(plane.down, view.centreMm[plane.down] + (y - PLANE_HEIGHT / 2) * view.pixelMm * plane.sign);
}

function moveCursor(pointMm) {
  const before = state.cursorMm;
  state.cursorMm = pointMm.map((mm, axis) => sliceMm(axis, sliceOf(axis, mm)));
  const overlay = OVERLAYS[state.mode].make();
  for (const plane of PLANES) if (before[plane.through] !== state.cursorMm[plane.through]) drawPlane(plane, overlay);
  showCursor();
}

function drawPlanes() {
  const overlay = OVERLAYS[state.mode].make();
  for (const button of byId("modes").children) button.ariaPressed = button.value === state.mode;
  byId("range-choice").hidden = state.mode !== "difference";
  byId("isodose-choice").hidden = !overlay.hasIsodoses;
  byId("legend").replaceChildren(...overlay.legend());
  for (const plane of PLANES) drawPlane(plane, overlay);
  showCursor();
}

function drawPlane(plane, overlay) {
  const rightMm = [0, 0, 0].with(plane.across, view.pixelMm), downMm = [0, 0, 0].with(plane.down, plane.sign * view.pixelMm);
  const read = (volume) => volume.plane(pointOf(plane, 0.5, 0.5), rightMm, downMm, PLANE_WIDTH, PLANE_HEIGHT);
  const scan = read(volumes.scan), values = overlay.sample(read);
  const [black, white] = content.scan.windows[byId("window").value], opacity = byId("opacity").valueAsNumber;
  const picture = new ImageData(PLANE_WIDTH, PLANE_HEIGHT), pixels = picture.data;
  for (let n = 0; n < scan.length; n++) {
    const grey = overlay.white * clamp((scan[n] - black) / (white - black), 0, 1);
    const share = Math.min(opacity * overlay.strength(values[n]), 1), rgb = share > 0 && overlay.colour(values[n]);
    for (let channel = 0; channel < 3; channel++) pixels[4 * n + channel] = rgb ? grey + share * (rgb[channel] - grey) : grey;
    pixels[4 * n + 3] = 255;
  }
  if (overlay.hasIsodoses && byId("isodoses").checked) {
    const levelsGy = ISODOSE_SHARES.map((share) => share * content.level_gy);
    const bands = values.map((gy) => (gy < levelsGy[0] ? 0 : levelsGy.findLastIndex((level) => gy >= level) + 1));
    outline(picture, bands, (band, beside) => band > beside && overlay.colour(levelsGy[band - 1]));
  }
  for (const labels of byId("contours").checked ? labelVolumes : []) {
    outline(picture, read(labels), (code, beside) => state.shown.get(code) ?? state.shown.get(beside));
  }
  plane.context.putImageData(picture, 0, 0);
  annotate(plane.context, plane.sides, view.pixelMm);
}

// Paints each pixel that differs from a neighbour, if `colourOf(its value, the neighbour's)` gives a colour.
function outline({ data, width }, values, colourOf) {
  const paint = (n, beside) => {
    const rgb = colourOf(values[n], values[beside]);
    if (rgb) data.set([...rgb, 255], 4 * n);
  };
  for (let n = 0; n < values.length - width; n++) {
    if (values[n] !== values[n + 1] && (n + 1) % width) paint(n, n + 1), paint(n + 1, n);
    if (values[n] !== values[n + width]) paint(n, n + width), paint(n + width, n);
  }
}

function showCursor() {
  const point = state.cursorMm;
  for (const plane of PLANES) {
    const offset = (axis) => (point[axis] - view.centreMm[axis]) / view.pixelMm;
    plane.hairs[0].style.left = `${50 + (100 * offset(plane.across)) / PLANE_WIDTH}%`;
    plane.hairs[1].style.top = `${50 + (100 * plane.sign * offset(plane.down)) / PLANE_HEIGHT}%`;
    plane.slider.value = sliceOf(plane.through, point[plane.through]);
    plane.caption.textContent = `${"xyz"[plane.through]} = ${point[plane.through].toFixed(1)} mm`;
  }
  const scan = volumes.scan.at(point), gy = volumes.dose.at(point);
  const parts = [
    content.scan.is_ct ? `${Math.round(scan)} HU` : `Signal ${Number(scan.toPrecision(3))} a.u.`,
    volumes.dose.covers(point) ? `Dose ${doseText(gy)} (${((100 * gy) / content.level_gy).toFixed(1)} %)` : "Off the dose's grid",
  ];
  if (volumes.reference?.covers(point)) {
    parts.push(`Reference ${doseText(volumes.reference.at(point))}`);
    if (volumes.dose.covers(point)) parts.push(`Difference ${signed(doseText(volumes.difference.at(point)))}`);
  } else if (volumes.reference) parts.push("Off the reference's grid");
  parts.push(GAMMA_CLASSES[volumes.gamma?.at(point)]?.[0]);
  parts.push(...labelVolumes.map((labels) => content.structures.list[labels.at(point) - 1]?.name));
  byId("readout").textContent = parts.filter(Boolean).join(" · ");
}
