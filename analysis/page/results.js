// The charts in which a run is one point: its final loss against a swept setting, its size or its cost.

const MARKS = {
  diverged: { symbol: "x", color: "#c8344b" },
  "blew up": { symbol: "triangle-up", color: "#c8344b" },
  failed: { symbol: "square", color: "#7d1c30" },
  halved: { symbol: "triangle-down", color: "#5f6b7a" },
};

function placeText(chart, x) {
  const tick = chart.ticks.find(([place]) => place === x);
  return literal(`${chart.against} ${tick?.[1] ?? rounded(x, 3)}`);
}

function resultTraces(chart, line, view) {
  const tell = (x, y, more = "") => `${literal(line.label)}<br><b>${rounded(y)}</b>${more} at ${placeText(chart, x)}`;
  if (!line.points) return [lineTrace(line, line.x, line.y, { hovertext: line.x.map((x, i) => tell(x, line.y[i])) })];
  const points = line.points.filter(([run]) => view.shows(run));
  const x = [...new Set(points.map(([, place]) => place))].sort((a, b) => a - b);
  const losses = x.map((place) => points.filter(([, own]) => own === place).map(([, , loss]) => loss));
  const spreadText = (values) => (values.length > 1 ? ` ± ${rounded(deviation(values), 2)} (${values.length} seeds)` : "");
  const hovertext = losses.map((values, i) => tell(x[i], mean(values), spreadText(values)));
  const spreads = losses.map((values) => (values.length > 1 ? deviation(values) : null));
  return x.length ? [lineTrace(line, x, losses.map(mean), { hovertext, error_y: errorBars(line, spreads) })] : [];
}

// On an axis of their own, in a row along the top of the frame.
function markTraces(chart, view) {
  return Object.entries(MARKS).flatMap(([fate, marker]) => {
    const marks = chart.marks.filter(([run, , own]) => own === fate && view.shows(run));
    const x = [...new Set(marks.map(([, place]) => place))].sort((a, b) => a - b);
    const names = (place) => marks.filter(([, own]) => own === place).map(([run]) => literal(run)).join("<br>");
    const hovertext = x.map((place) => `${names(place)}<br><b>${fate}</b>`);
    const trace = { name: fate, x, y: x.map(() => 0.96), yaxis: "y2", mode: "markers", marker: { ...marker, size: 9 } };
    return x.length ? [{ ...trace, hovertext, hoverinfo: "text", showlegend: true }] : [];
  });
}

function drawResults(chart, view) {
  const marks = markTraces(chart, view);
  const places = chart.ticks.map(([place]) => place);
  const xaxis = { title: { text: literal(chart.against) }, type: chart.scale };
  if (chart.against === "FLOPs") xaxis.exponentformat = "e";
  if (places.length) {
    const ticktext = chart.ticks.map(([, label]) => literal(shortened(label, 24)));
    Object.assign(xaxis, { tickvals: places, ticktext, autorangeoptions: { include: places } });
  } else if (chart.scale === "log") {
    const all = chart.lines.flatMap((line) => line.x ?? line.points.map(([, x]) => x));
    xaxis.dtick = highest(all) < 60 * lowest(all) ? "D2" : undefined;
    xaxis.minorloglabels = "complete";
  }
  const layout = { xaxis, yaxis: { type: view.logY ? "log" : "linear" } };
  if (marks.length) layout.yaxis2 = { overlaying: "y", range: [0, 1], fixedrange: true, visible: false };
  draw(chart.name, [...chart.lines.flatMap((line) => resultTraces(chart, line, view)), ...marks], layout);
}
