// Reads and zooms a chart with the keyboard, and keeps the focus in sight.

// By a chart's id: the line and the point that the reader is on.
const cursors = new Map();

// The chart's lines, each a list of the points in sight. A heatmap's lines are its rows.
function readableLines(chart) {
  const [left, right] = chart.layout.xaxis.range.map((value) => fromAxis(chart.layout.xaxis, value));
  const lines = chart.data.flatMap((trace, curveNumber) => {
    if (!trace.hovertext) return [];
    const middle = (i) => (trace.base ? trace.base[i] + trace.x[i] / 2 : trace.x[i]);
    const points = (texts, number) => texts.map((text, i) => ({ x: middle(i), text, curveNumber, pointNumber: number(i) }));
    if (trace.type === "heatmap") return trace.hovertext.map((row, r) => points(row, (i) => [r, i]));
    return [points(trace.hovertext, (i) => i)];
  });
  const slack = 1e-9 * Math.abs(right);
  return lines.map((line) => line.filter(({ x }) => left - slack <= x && x <= right + slack)).filter((line) => line.length);
}

function moveCursor(chart, byLines, byPoints) {
  const lines = readableLines(chart);
  if (!lines.length) return;
  const cursor = cursors.get(chart.id);
  const number = cursor ? (cursor.line + byLines + lines.length) % lines.length : 0;
  const line = lines[number];
  const distances = line.map(({ x }) => Math.abs(x - cursor?.x));
  // Several points can have the same x.
  const here = !byLines && line[cursor?.index]?.x === cursor?.x ? cursor?.index : distances.indexOf(lowest(distances));
  const wanted = cursor ? here + byPoints : Number.isFinite(byPoints) ? 0 : byPoints;
  const index = Math.max(0, Math.min(line.length - 1, wanted));
  const { x, text, curveNumber, pointNumber } = line[index];
  cursors.set(chart.id, { line: number, index, x });
  chart.closest("figure").querySelector("output").value = plain(text);
  Plotly.Fx.hover(chart, [{ curveNumber, pointNumber }], `x${chart.data[curveNumber].yaxis ?? "y"}`);
}

// Around the point that the reader is on, or else the middle.
function zoomBy(chart, factor) {
  const axis = chart.layout.xaxis;
  const place = toAxis(axis, cursors.get(chart.id)?.x);
  const centre = axis.range[0] <= place && place <= axis.range[1] ? place : mean(axis.range);
  const x = axis.range.map((end) => Number(fromAxis(axis, centre + factor * (end - centre)).toPrecision(9)));
  if (x.every(Number.isFinite) && x[0] < x[1]) setZoom(chart.id, { x });
}

function panBy(chart, share) {
  const axis = chart.layout.xaxis;
  const shift = share * (axis.range[1] - axis.range[0]);
  setZoom(chart.id, { x: axis.range.map((end) => Number(fromAxis(axis, end + shift).toPrecision(9))) });
}

function pressKey(chart, event) {
  const sideways = (sign) => (event.shiftKey ? panBy(chart, sign / 4) : moveCursor(chart, 0, sign));
  const action = {
    ArrowLeft: () => sideways(-1),
    ArrowRight: () => sideways(1),
    ArrowUp: () => moveCursor(chart, -1, 0),
    ArrowDown: () => moveCursor(chart, 1, 0),
    PageUp: () => moveCursor(chart, 0, -25),
    PageDown: () => moveCursor(chart, 0, 25),
    Home: () => moveCursor(chart, 0, -Infinity),
    End: () => moveCursor(chart, 0, Infinity),
    "+": () => zoomBy(chart, 1 / 2),
    "=": () => zoomBy(chart, 1 / 2),
    "-": () => zoomBy(chart, 2),
    0: () => setZoom(chart.id, {}),
    Escape: () => setZoom(chart.id, {}),
  }[event.key];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
}

function leaveChart(chart) {
  chart.closest("figure").querySelector("output").value = "";
  Plotly.Fx.unhover(chart);
}

// The browser takes what lies under the sticky controls, or under a table's first column, to be in sight.
function uncoverFocus({ target }) {
  const [cell, frame] = [target.closest("th, td"), target.closest(".scroll")];
  if (cell?.cellIndex && frame) {
    const { left, right } = cell.getBoundingClientRect();
    const under = cell.parentNode.cells[0].getBoundingClientRect().right - left;
    frame.scrollLeft -= Math.max(under, Math.min(0, frame.getBoundingClientRect().right - right));
  }
  if (!controls || controls.contains(target) || !controls.parentNode.contains(target) || !target.matches(":focus-visible")) return;
  const covered = getComputedStyle(controls).position === "sticky" ? controls.offsetHeight : 0;
  const overlap = covered + 8 - (target.closest("figure") ?? target).getBoundingClientRect().top;
  if (overlap > 0) scrollBy(0, -overlap);
}
