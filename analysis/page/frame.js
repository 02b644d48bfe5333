// Puts traces into a chart's frame, and looks after its size, its zoom and its legend.
// A trace's `meta.unrest` is as in chart.py. Every point that can be read has a `hovertext`.

const CONFIG = { displayModeBar: false, showTips: false, doubleClick: false, showAxisRangeEntryBoxes: false };
const AXIS = { gridcolor: "#eef0f3", linecolor: "#cfd4dc", zeroline: false, automargin: true, exponentformat: "B" };
const DASHES = { dashed: "dash", dotted: "dot" };
// A colour always means a run. All else has this one, and a symbol: Plotly's name for it, and its sign in a legend.
const NEUTRAL = "#475063";
const SIGNS = {
  circle: "●", diamond: "◆", cross: "✚", star: "★", pentagon: "⬟", hexagon: "⬢", bowtie: "⧓", "triangle-left": "◀", "triangle-right": "▶",
  x: "✖", square: "■", "triangle-up": "▲", "triangle-down": "▼", "circle-open": "○", "line-ns-open": "❘",
};
const symbolNumber = (number) => Object.keys(SIGNS)[number % 9];
const MOST_LEGEND_ENTRIES = 24;

// By a chart's id: what it was last drawn from.
const drawings = new Map();

// Plotly gives the range of a log axis as logarithms.
const toAxis = (axis, value) => (axis.type === "log" ? Math.log10(value) : value);
const fromAxis = (axis, value) => (axis.type === "log" ? 10 ** value : value);

function lineTrace(line, x, y, rest = {}) {
  const color = line.colour ?? runs.get(line.runs[0]).colour;
  // A value of every step would bury its line under markers.
  const solid = x.length <= (line.means ? 5 : 40) ? "lines+markers" : "lines";
  return {
    name: literal(line.label), x, y,
    mode: { solid, points: "markers", rings: "markers" }[line.style] ?? (x.length > 1 ? "lines" : "markers"),
    line: { color, width: 1.6, dash: DASHES[line.style] ?? "solid" },
    marker: line.style === "rings" ? { color, size: 12, symbol: "circle-open" } : { color, size: line.style === "points" ? 7 : 5 },
    hoverinfo: "text",
    showlegend: line.in_legend,
    meta: { unrest: line.unrest },
    ...rest,
  };
}

const errorBars = (line, array) => ({ array, color: line.colour ?? runs.get(line.runs[0]).colour, thickness: 1, width: 3 });

// `note` says what has been done to the values, for a download.
function draw(id, traces, layout, note = "") {
  drawings.set(id, { traces, layout, note });
  redraw(id);
}

function redraw(id) {
  const chart = document.getElementById(id);
  const { traces, layout } = drawings.get(id);
  loosenZoom(id, traces);
  const [xaxis, yaxis] = ["x", "y"].map((name) => zoomed({ ...AXIS, ...structuredClone(layout[`${name}axis`]) }, zooms.get(id)?.[name]));
  if (!yaxis.range) Object.assign(yaxis, fitted(traces, xaxis, yaxis));
  const isNew = !chart.data;
  Plotly.react(chart, traces, {
    font: { family: "system-ui, sans-serif", size: 11, color: "#475063" },
    margin: { l: 48, r: 18, t: 14, b: 44 },
    hovermode: "closest",
    hoverlabel: { bgcolor: "white", font: { color: "#1c2430" } },
    ...structuredClone(layout),
    xaxis, yaxis,
    showlegend: false,
    width: chart.clientWidth,
    height: chart.clientHeight,
  }, CONFIG);
  if (isNew) listen(chart);
  chart.closest("figure").querySelector("[data-action=reset]").hidden = !zooms.has(id);
  drawLegend(chart, traces);
  const message = runBoxes.some((box) => box.checked) ? "None of the ticked runs has this." : "No run is ticked.";
  Object.assign(chart.closest("figure").querySelector(".empty"), { textContent: message, hidden: traces.length > 0 });
}

const isFramed = (trace) => trace.meta?.unrest !== undefined && trace.x.length > 0;

// The heights of a trace between two places on the x axis.
function heightsWithin({ x, y, error_y }, [left, right] = [-Infinity, Infinity]) {
  return y.flatMap((value, i) => {
    const reach = error_y?.array[i] ?? 0;
    const before = x[i] < left && x[i + 1] >= left ? [interpolate(x, y, left)] : [];
    const after = x[i] <= right && x[i + 1] > right ? [interpolate(x, y, right)] : [];
    return [...before, ...after, ...(left <= x[i] && x[i] <= right ? [value - reach, value + reach] : [])];
  });
}

// A zoom in which nothing is left to see gives up its y range, and if need be its x range too.
function loosenZoom(id, traces) {
  const [zoom, framed] = [zooms.get(id), traces.filter(isFramed)];
  if (!zoom || !framed.length) return;
  const spans = framed.map((trace) => heightsWithin(trace, zoom.x)).filter((heights) => heights.length);
  if (spans.length && (!zoom.y || spans.some((heights) => lowest(heights) <= zoom.y[1] && zoom.y[0] <= highest(heights)))) return;
  if (spans.length && zoom.x) zooms.set(id, { x: zoom.x });
  else zooms.delete(id);
}

function zoomed(axis, zoom) {
  const range = zoom?.map((value) => toAxis(axis, value));
  return range?.every(Number.isFinite) ? { ...axis, range, autorange: false } : axis;
}

// The y range for what is in sight. Only the calmest traces set its top, so a diverged run does not flatten the rest.
function fitted(traces, xaxis, yaxis) {
  const framed = traces.filter(isFramed);
  const calmest = lowest(framed.map((trace) => trace.meta.unrest));
  const calm = framed.filter((trace) => trace.meta.unrest === calmest);
  if (calm.length === framed.length && !xaxis.range) return {};
  const sight = xaxis.range?.map((value) => fromAxis(xaxis, value));
  const values = (some) => some.flatMap((trace) => heightsWithin(trace, sight)).map((value) => toAxis(yaxis, value)).filter(Number.isFinite);
  const [low, high] = [lowest(values(framed)), highest(values(calm))];
  return high > low ? { range: [low - 0.05 * (high - low), high + 0.05 * (high - low)] } : {};
}

function setZoom(id, zoom) {
  if (Object.keys(zoom).length) zooms.set(id, zoom);
  else zooms.delete(id);
  redraw(id);
  saveView();
}

function listen(chart) {
  chart.on("plotly_relayout", (change) => {
    const moved = ["x", "y"].filter((name) => Object.keys(change).some((key) => key.startsWith(`${name}axis.range`)));
    const range = (axis) => axis.range.map((value) => Number(fromAxis(axis, value).toPrecision(9)));
    const ranges = Object.fromEntries(moved.map((name) => [name, range(chart.layout[`${name}axis`])]));
    if (moved.length) setZoom(chart.id, { ...zooms.get(chart.id), ...ranges });
  });
  chart.on("plotly_doubleclick", () => setTimeout(() => setZoom(chart.id, {})));
  // A finger scrolls the page. Plotly still sees a tap, as the mouse events that follow it.
  for (const type of ["touchstart", "touchmove", "touchend"]) {
    chart.addEventListener(type, (event) => event.stopPropagation(), { capture: true, passive: true });
  }
}

// In HTML, because Plotly's own legend squeezes a narrow chart.
function drawLegend(chart, traces) {
  const listed = traces.filter((trace) => trace.showlegend);
  const entries = listed.slice(0, isPrinting() ? undefined : MOST_LEGEND_ENTRIES).map((trace) => {
    const [entry, sign] = [document.createElement("span"), document.createElement("i")];
    if (trace.mode === "markers" || trace.marker?.symbol) sign.textContent = SIGNS[trace.marker.symbol ?? "circle"];
    else sign.className = trace.line.dash ?? "solid";
    sign.style.color = trace.line?.color ?? NEUTRAL;
    entry.append(sign, plain(trace.name));
    return entry;
  });
  const others = listed.length > entries.length ? [`and ${listed.length - entries.length} more`] : [];
  chart.closest("figure").querySelector(".legend").replaceChildren(...entries, ...others);
}
