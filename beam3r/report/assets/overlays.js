// What can lie over the image. Each overlay samples its values, colours them, and draws its legend.

const DOSE_COLOURS = ramp([[48, 60, 190], [30, 150, 245], [25, 215, 190], [130, 235, 70], [245, 215, 45], [250, 125, 25], [215, 25, 25]]);
const DIFFERENCE_COLOURS = ramp([[20, 70, 220], [110, 175, 255], [245, 245, 245], [255, 150, 110], [210, 20, 30]]);
const GAMMA_CLASSES = [null, ["Pass", [70, 185, 120]], ["Fail, too low", [50, 90, 255]], ["Fail, too high", [255, 45, 45]]];
const ISODOSE_SHARES = [0.1, 0.3, 0.5, 0.7, 0.8, 0.95];
const WASH_FROM_SHARE = 0.03;
const DIFFERENCE_RANGES_PERCENT = [1, 2, 3, 5, 10, 20, 50, 100];

function ramp(stops) {
  return Array.from({ length: 256 }, (_, n) => {
    const place = (n / 255) * (stops.length - 1), first = Math.min(Math.floor(place), stops.length - 2);
    return stops[first].map((value, channel) => Math.round(value + (place - first) * (stops[first + 1][channel] - value)));
  });
}

const pick = (colours, share) => colours[clamp(Math.round(share * 255), 0, 255)];

function colourBar(colours, ticks) {
  const canvas = element("canvas", { width: 256, height: 1 });
  canvas.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(colours.flatMap((rgb) => [...rgb, 255])), 256), 0, 0);
  return [canvas, element("div", {}, ...ticks.map((tick) => element("span", {}, tick)))];
}

// `sample` takes a function that reads one volume. `strength` scales the opacity, and is 0 where nothing is drawn.
// `white` is the brightest grey, which pale colours need lower.
function doseOverlay(role) {
  const topGy = content.top_gy;
  return {
    hasIsodoses: true,
    white: 235,
    sample: (read) => read(volumes[role]),
    colour: (gy) => pick(DOSE_COLOURS, gy / topGy),
    strength: (gy) => (gy >= WASH_FROM_SHARE * content.level_gy ? 1 : 0),
    legend: () => colourBar(DOSE_COLOURS, [0, 0.25, 0.5, 0.75, 1].map((share) => doseText(share * topGy))),
  };
}

function differenceOverlay() {
  const percent = Number(byId("range").value), rangeGy = (percent / 100) * content.level_gy;
  return {
    white: 150,
    sample: (read) => read(volumes.difference),
    colour: (gy) => pick(DIFFERENCE_COLOURS, 0.5 + gy / rangeGy / 2),
    strength: (gy) => Math.min((5 * Math.abs(gy)) / rangeGy, 1.6),
    legend: () => colourBar(DIFFERENCE_COLOURS, [`-${doseText(rangeGy)}`, "Dose minus reference", `+${doseText(rangeGy)}`]),
  };
}

function gammaOverlay() {
  return {
    white: 150,
    sample: (read) => read(volumes.gamma),
    colour: (code) => GAMMA_CLASSES[code][1],
    strength: (code) => [0, 0.8, 1.8, 1.8][code],
    legend: () => GAMMA_CLASSES.slice(1).map(([name, rgb]) => element("span", {}, swatch(rgb), `${name} `)),
  };
}

const OVERLAYS = {
  dose: { title: "Dose", needs: "dose", make: () => doseOverlay("dose") },
  reference: { title: "Reference", needs: "reference", make: () => doseOverlay("reference") },
  difference: { title: "Difference", needs: "difference", make: differenceOverlay },
  gamma: { title: "Gamma", needs: "gamma", make: gammaOverlay },
};
