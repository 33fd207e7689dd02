// Decodes the layers, and fills the page.

function showSummary() {
  byId("notes").append(...content.notes.map((note) => element("li", {}, note)));
  for (const { name, value, unit, detail } of content.figures) {
    const text = value === null ? "n/a" : unit === "Gy" ? doseText(value) : `${value.toFixed(2)} ${unit}`;
    byId("figures").append(element("div", {}, name, element("strong", {}, text), element("small", {}, detail)));
  }
  for (const [title, ...cells] of content.inputs) {
    byId("inputs").append(element("tr", {}, element("th", {}, title), ...cells.map((cell) => element("td", {}, cell))));
  }
  const averaged = Object.entries({ image: content.scan.layer, ...content.layers })
    .filter(([, layer]) => layer.averaged)
    .map(([role, layer]) => `the ${role} over ${layer.spacing_xyz_mm.map((mm) => +mm.toPrecision(3)).join(" × ")} mm`);
  byId("resolution").textContent =
    "The figures at the top, the histograms and the integrated depth dose come from the full data. " +
    "The pictures, the values at the cursor and the depth dose come from a rounded copy" +
    (averaged.length ? `, which averages ${averaged.join(", ")}.` : ".");
}

try {
  for (const [role, layer] of Object.entries({ scan: content.scan.layer, ...content.layers })) {
    volumes[role] = await Volume.decode(layer, role !== "gamma");
  }
  for (const layer of content.structures?.layers ?? []) labelVolumes.push(await Volume.decode(layer, false));
  showSummary();
  if (content.structures) setUpStructures();
  setUpPlanes();
  setUpBeams();
  document.body.dataset.state = "ready";
} catch (error) {
  byId("status").textContent = `This page could not be drawn: ${error}`;
  document.body.dataset.state = "failed";
  throw error;
}
