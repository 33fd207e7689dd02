// The beam's-eye view and the depth doses. Seen from the source, u runs to the right and v up, towards the gantry.

const RADIOGRAPH_PIXELS = 3; // canvas pixels to one ray
const CURVES = {
  dose: { name: "Dose", colour: "#0b63ce" },
  reference: { name: "Reference", colour: "#d9480f", dashed: true },
};
const eye = { field: null, probeUvMm: [0, 0], pixelMm: 1, middleVMm: 0, shadows: null };

function setUpBeams() {
  const slider = byId("field"), canvas = byId("eye");
  Object.assign(slider, { max: content.fields.length - 1, hidden: content.fields.length === 1, oninput: chooseField });
  onPoint(canvas, (x, y) => {
    eye.probeUvMm = uvOf(x, y);
    drawEye();
    drawDepthDose();
  });
  chooseField();
}

const uvOf = (x, y) => [(x - byId("eye").width / 2) * eye.pixelMm, eye.middleVMm - (y - byId("eye").height / 2) * eye.pixelMm];

// The corners of each open leaf pair, as u and v.
function openings({ openings_mm: rectangles = [], leaves_to_uv: turn }) {
  const toUv = ([travel, stacking]) => [0, 1].map((axis) => travel * turn[0][axis] + stacking * turn[1][axis]);
  return rectangles.map(([left, right, lower, upper]) => [[left, lower], [right, lower], [right, upper], [left, upper]].map(toUv));
}

function chooseField() {
  const index = byId("field").valueAsNumber, field = content.fields[index], { width, height } = byId("eye");
  const caption = field.caption ?? "No plan was given, so this is a parallel view through the dose maximum";
  const parts = [`${index + 1} of ${content.fields.length}`, `Gantry ${+field.gantry_deg.toFixed(1)}°`, ...field.setup, caption];
  byId("field-caption").textContent = parts.join(" · ");

  // Frame the image's length, and widen that until the whole aperture fits.
  const corners = field.spots ?? openings(field).flat();
  const spansMm = extentMm.map((ends, axis) => ends.map((end) => (end - field.centre_mm[axis]) * field.axes[2][axis]));
  const [lowest, highest] = [Math.min, Math.max].map((pick) => clamp(spansMm.reduce((sum, span) => sum + pick(...span), 0), -200, 200));
  eye.middleVMm = (lowest + highest) / 2;
  eye.pixelMm = corners.reduce(
    (mm, [u, v]) => Math.max(mm, (2.4 * Math.abs(u)) / width, (2.4 * Math.abs(v - eye.middleVMm)) / height),
    Math.max(1.1 * (highest - lowest), 200) / height,
  );
  Object.assign(eye, { field, probeUvMm: field.probe_uv_mm, shadows: null });
  drawEye();
  drawDepthDose();
  drawIntegrated();
}

// The part of the ray through (u, v) that lies within the image: its start, unit direction and length.
function rayThrough([u, v]) {
  const { centre_mm: centre, axes: [ahead, right, up], source_distance_mm: distance } = eye.field;
  const offset = along(along([0, 0, 0], right, u), up, v), point = along(centre, offset, 1);
  const heading = along(ahead, offset, distance ? 1 / distance : 0);
  const direction = along([0, 0, 0], heading, 1 / Math.hypot(...heading));
  let [enter, leave] = [-Infinity, Infinity];
  extentMm.forEach((ends, axis) => {
    const crossings = ends.map((end) => (end - point[axis]) / (direction[axis] || 1e-12));
    [enter, leave] = [Math.max(enter, Math.min(...crossings)), Math.min(leave, Math.max(...crossings))];
  });
  return leave > enter ? { start: along(point, direction, enter), direction, lengthMm: leave - enter } : null;
}

function sampleRay(volume, ray, stepMm, out = new Float32Array(Math.ceil(ray.lengthMm / stepMm))) {
  return volume.line(along(ray.start, ray.direction, stepMm / 2), along([0, 0, 0], ray.direction, stepMm), out);
}

// A radiograph of the image, with the outlines of the structures that are shown.
function castShadows() {
  const [width, height] = [byId("eye").width, byId("eye").height].map((pixels) => Math.ceil(pixels / RADIOGRAPH_PIXELS));
  const diagonalMm = Math.hypot(...extentMm.map(([low, high]) => high - low));
  const stepMm = Math.max(Math.min(...content.scan.layer.spacing_xyz_mm), diagonalMm / 200);
  const buffer = new Float32Array(Math.ceil(diagonalMm / stepMm) + 1), sums = new Float32Array(width * height);
  const shown = [...state.shown].slice(0, 30), bits = new Int32Array((content.structures?.list.length ?? 0) + 1);
  shown.forEach(([code], bit) => (bits[code] = 1 << bit));
  const crossed = new Int32Array(width * height), { skin, is_ct: isCt } = content.scan;
  for (let n = 0; n < sums.length; n++) {
    const ray = rayThrough(uvOf(((n % width) + 0.5) * RADIOGRAPH_PIXELS, (Math.floor(n / width) + 0.5) * RADIOGRAPH_PIXELS));
    if (!ray) continue;
    const samples = sampleRay(volumes.scan, ray, stepMm, buffer.subarray(0, Math.ceil(ray.lengthMm / stepMm)));
    // Bone counts extra, as it does for kilovoltage X-rays.
    for (const value of samples) sums[n] += isCt ? Math.max(value + 1000, 0) + 5 * clamp(value - 100, 0, 1500) : Math.max(value - skin, 0);
    for (const labels of shown.length ? labelVolumes : []) {
      for (const code of sampleRay(labels, ray, stepMm, samples)) crossed[n] |= bits[code];
    }
  }
  const white = sums.toSorted()[Math.floor(0.998 * sums.length)] || 1, picture = new ImageData(width, height);
  sums.forEach((sum, n) => picture.data.fill(255 * (sum / white) ** 1.5, 4 * n, 4 * n + 3).fill(255, 4 * n + 3, 4 * n + 4));
  outline(picture, crossed, (ours, theirs) => shown[31 - Math.clz32(ours & ~theirs)]?.[1]);
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d").putImageData(picture, 0, 0);
  return canvas;
}

function drawEye() {
  const context = byId("eye").getContext("2d"), { width, height } = context.canvas, { field, pixelMm } = eye;
  const shadows = (eye.shadows ??= castShadows());
  context.drawImage(shadows, 0, 0, shadows.width * RADIOGRAPH_PIXELS, shadows.height * RADIOGRAPH_PIXELS);

  context.save();
  context.transform(1 / pixelMm, 0, 0, -1 / pixelMm, width / 2, height / 2 + eye.middleVMm / pixelMm); // now in u, v
  Object.assign(context, { lineWidth: 1.5 * pixelMm, strokeStyle: "#ffd43b", fillStyle: "#ffd43b40" });
  const delivered = new Path2D();
  for (const corners of openings(field)) delivered.addPath(new Path2D(`M${corners.join(" ")}Z`));
  const heaviest = (field.spots ?? []).reduce((most, spot) => Math.max(most, spot[2]), 0) || 1;
  for (const [u, v, weight] of field.spots ?? []) {
    const radiusMm = 2.5 * Math.sqrt(weight / heaviest);
    delivered.moveTo(u + radiusMm, v);
    delivered.arc(u, v, radiusMm, 0, 2 * Math.PI);
  }
  context.fill(delivered);
  context.stroke(delivered);
  const arm = 12 * pixelMm, probe = new Path2D();
  context.strokeStyle = "white";
  context.stroke(new Path2D(`M${-arm} 0H${arm}M0 ${-arm}V${arm}`));
  probe.arc(...eye.probeUvMm, 7 * pixelMm, 0, 2 * Math.PI);
  Object.assign(context, { lineWidth: 3 * pixelMm, strokeStyle: "#339af0" });
  context.stroke(probe);
  context.restore();

  annotate(context, field.sides, pixelMm);
}

function doseCurves(first, step, valuesOf) {
  const roles = Object.keys(CURVES).filter((role) => volumes[role]);
  return roles.map((role) => ({ ...CURVES[role], first, step, values: valuesOf(role).map((value) => value / unitGy) }));
}

function drawDepthDose() {
  const ray = rayThrough(eye.probeUvMm), stepMm = Math.max(0.5, (ray?.lengthMm ?? 0) / 2000);
  const inBody = ray ? Array.from(sampleRay(volumes.scan, ray, stepMm), (value) => value > content.scan.skin) : [];
  const [surface, exit] = [inBody.indexOf(true), inBody.lastIndexOf(true)];
  const [u, v] = eye.probeUvMm.map((mm) => signed(mm.toFixed(1)));
  byId("ray-caption").textContent = surface < 0 ? "This ray misses the body" : `${u} mm across, ${v} mm up`;
  const known = (volume) =>
    sampleRay(volume, ray, stepMm).map((gy, n) => (volume.covers(along(ray.start, ray.direction, (n + 0.5) * stepMm)) ? gy : NaN));
  const curves = surface < 0 ? [] : doseCurves((0.5 - surface) * stepMm, stepMm, (role) => known(volumes[role]));
  const xRange = [0, Math.max((exit + 1 - surface) * stepMm, 10)];
  drawChart(byId("depth"), curves, { xTitle: "Depth from the surface (mm)", yTitle: `Dose (${doseUnit})`, xRange, keyed: true });
}

function drawIntegrated() {
  const { integrated, origin } = eye.field;
  byId("integrated-figure").hidden = !integrated;
  if (!integrated) return;
  const { first_mm: first, step_mm: step, distance_percent: distance } = integrated;
  const curves = doseCurves(first, step, (role) => integrated[role]);
  const dosed = integrated.dose.map((_, n) => curves.some((curve) => curve.values[n] > 0));
  const ends = dosed.includes(true) ? [dosed.indexOf(true) - 2, dosed.lastIndexOf(true) + 2] : [0, dosed.length];
  byId("integrated-caption").textContent = distance === undefined ? "" : `RMS error ${distance.toFixed(2)} % of the peak`;
  drawChart(byId("integrated"), curves, {
    xTitle: `Distance beyond ${origin} (mm)`,
    yTitle: `Dose × area (${doseUnit} cm²)`,
    xRange: ends.map((n) => first + n * step),
    keyed: true,
  });
}
