// Dose-volume histograms and their table. Ticking a structure also draws its contours.

const STRUCTURE_COLOURS = [
  [230, 50, 160], [0, 160, 220], [240, 140, 0], [40, 170, 70], [140, 90, 230],
  [225, 55, 50], [0, 165, 150], [175, 160, 0], [165, 105, 60], [110, 130, 160],
];
const FIRST_SHOWN = 6;
const DVH_COLUMNS = { min_gy: "Min", mean_gy: "Mean", max_gy: "Max", d98_gy: "D98", d95_gy: "D95", d50_gy: "D50", d2_gy: "D2" };

function setUpStructures() {
  const isTarget = (structure) => Number(structure.label === content.target_label);
  const ranked = content.structures.list
    .map((structure, index) => ({ ...structure, code: index + 1 }))
    .sort((a, b) => isTarget(b) - isTarget(a) || b.dose.mean_gy - a.dose.mean_gy);
  const heading = (title, unit) => element("th", {}, title, element("small", {}, unit));
  const headings = [heading("Structure", ""), heading("Volume", "cm³"), ...Object.values(DVH_COLUMNS).map((title) => heading(title, doseUnit))];
  byId("dvh-table").append(element("tr", {}, ...headings), ...ranked.flatMap(structureRows));
  byId("dvh-caption").textContent = volumes.reference ? "Dashed lines and small figures are the reference's" : "";
  byId("structures").hidden = false;
  drawHistograms();
}

// Where the two doses cover different parts of a structure, a second row compares them over the part that they share.
function structureRows(structure, rank) {
  const colour = STRUCTURE_COLOURS[rank % STRUCTURE_COLOURS.length];
  const box = element("input", { type: "checkbox", checked: rank < FIRST_SHOWN });
  if (box.checked) state.shown.set(structure.code, colour);
  box.oninput = () => {
    if (box.checked) state.shown.set(structure.code, colour);
    else state.shown.delete(structure.code);
    eye.shadows = null;
    drawHistograms();
    drawPlanes();
    drawEye();
  };
  const warning = Object.keys(CURVES)
    .filter((role) => structure[role]?.outside_percent)
    .map((role) => `${+structure[role].outside_percent.toPrecision(3)} % is off the ${role}'s grid, and left out of its figures`)
    .join("; ");
  const row = (title, { volume_cm3: volume, dose, reference }) =>
    element(
      "tr",
      {},
      element("td", {}, ...title),
      element("td", {}, volume.toFixed(volume < 1 ? 3 : 1)),
      ...Object.keys(DVH_COLUMNS).map((key) => element("td", {}, doseNumber(dose[key]), element("small", {}, reference ? doseNumber(reference[key]) : ""))),
    );
  const title = [element("label", {}, box, swatch(colour), structure.name), element("small", {}, warning)];
  if (!structure.shared?.volume_cm3) return [row(title, structure)];
  return [row(title, { ...structure, reference: null }), row([element("small", {}, "The part that both cover, as in the curves")], structure.shared)];
}

function drawHistograms() {
  const curves = [...state.shown].flatMap(([code, colour]) => {
    const whole = content.structures.list[code - 1], structure = whole.shared?.volume_cm3 ? whole.shared : whole;
    return Object.keys(CURVES)
      .filter((role) => structure[role])
      .map((role) => ({
        name: whole.name,
        colour: css(colour),
        dashed: CURVES[role].dashed,
        first: 0,
        step: structure[role].bin_gy / unitGy,
        values: structure[role].volume_percent,
      }));
  });
  const highest = Math.max(content.level_gy / unitGy, ...curves.map((curve) => curve.step * curve.values.length));
  const titles = { xTitle: `Dose (${doseUnit})`, yTitle: "Volume (%)" };
  drawChart(byId("dvh"), curves, { ...titles, xRange: [0, 1.02 * highest], yTop: 102, width: 520, height: 400 });
}
