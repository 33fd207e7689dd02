// Line charts. A curve is { first, step, values, colour, dashed, name }; `keyed` names the curves in a corner.

function drawChart(svg, curves, { xTitle, yTitle, xRange, yTop, keyed = false, width = 440, height = 366 }) {
  const add = (tag, attributes, ...children) => {
    const node = document.createElementNS(svg.namespaceURI, tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.append(...children);
    return svg.appendChild(node);
  };
  const highest = yTop ?? 1.04 * (Math.max(0, ...curves.map((curve) => Math.max(...curve.values.filter(Number.isFinite)))) || 1);
  const left = 30 + 8 * Math.max(...ticks(0, highest).map((y) => String(y).length));
  const [right, top, bottom] = [width - 14, keyed ? 26 : 10, height - 42];
  const toX = (x) => left + ((x - xRange[0]) / (xRange[1] - xRange[0])) * (right - left);
  const toY = (y) => bottom - (y / highest) * (bottom - top);

  svg.replaceChildren();
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  for (const x of ticks(...xRange)) {
    add("line", { x1: toX(x), x2: toX(x), y1: top, y2: bottom });
    add("text", { x: toX(x), y: bottom + 16, "text-anchor": "middle" }, String(x));
  }
  for (const y of ticks(0, highest)) {
    add("line", { x1: left, x2: right, y1: toY(y), y2: toY(y) });
    add("text", { x: left - 6, y: toY(y) + 4, "text-anchor": "end" }, String(y));
  }
  add("text", { x: (left + right) / 2, y: height - 6, "text-anchor": "middle" }, xTitle);
  add("text", { transform: `translate(12 ${(top + bottom) / 2}) rotate(-90)`, "text-anchor": "middle" }, yTitle);

  curves.forEach((curve, index) => {
    const style = { stroke: curve.colour, class: curve.dashed ? "dashed" : "solid" };
    const points = Array.from(curve.values, (y, n) => [curve.first + n * curve.step, y])
      .filter(([x, y]) => x >= xRange[0] && x <= xRange[1] && Number.isFinite(y))
      .map(([x, y]) => `${toX(x).toFixed(1)},${toY(y).toFixed(1)}`);
    const line = add("polyline", { ...style, points: points.join(" ") });
    line.appendChild(document.createElementNS(svg.namespaceURI, "title")).append(curve.name);
    if (keyed) {
      add("polyline", { ...style, points: `${left + 90 * index},10 ${left + 90 * index + 24},10` });
      add("text", { x: left + 90 * index + 30, y: 14 }, curve.name);
    }
  });
}

function ticks(low, high) {
  const step = roundStep((high - low) / 8), first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, n) => Number(((first + n) * step).toPrecision(10)));
}
