// The charts in which a run is one point: its final loss against a swept setting, its size or its cost.

const MARKS = { diverged: "x", "blew up": "triangle-up", failed: "square", halved: "triangle-down" };

function placeText(chart, x) {
  const tick = chart.ticks.find(([place]) => place === x);
  return literal(`${chart.against} ${tick?.[1] ?? rounded(x, 3)}`);
}

function resultTraces(chart, line, view) {
  const tell = (x, y, more = "") => `${literal(line.label)}<br><b>${rounded(y)}</b>${more} at ${placeText(chart, x)}`;
  if (!line.points) {
    const text = line.x.map((_, i) => (i === line.x.length - 1 ? literal(line.tag) : ""));
    const tagged = line.tag && { mode: "lines+text", text, textposition: "top left", textfont: { size: 10 } };
    return [lineTrace(line, line.x, line.y, { hovertext: line.x.map((x, i) => tell(x, line.y[i])), ...tagged })];
  }
  const points = line.points.filter(([run]) => view.shows(run));
  const x = [...new Set(points.map(([, place]) => place))].sort((a, b) => a - b);
  const losses = x.map((place) => points.filter(([, own]) => own === place).map(([, , loss]) => loss));
  const spreadText = (values) => (values.length > 1 ? ` ± ${rounded(deviation(values), 2)} (${values.length} seeds)` : "");
  const hovertext = losses.map((values, i) => tell(x[i], mean(values), spreadText(values)));
  const spreads = losses.map((values) => (values.length > 1 ? deviation(values) : null));
  const color = x.map((place) => runs.get(points.find(([, own]) => own === place)[0]).colour);
  const marker = { color, size: 10, symbol: symbolNumber(line.symbol) };
  const looks = { marker, line: { color: NEUTRAL, width: 1 }, mode: line.style === "solid" ? "lines+markers" : "markers" };
  return x.length ? [lineTrace(line, x, losses.map(mean), { hovertext, error_y: errorBars(line, spreads), ...looks })] : [];
}

// A run with a figure stands at it. The others stand in a strip above the frame, where nothing reads as one.
function markTraces(chart, view) {
  const shown = chart.marks.filter(([run]) => view.shows(run)).map(([run, x, fate, y, step]) => ({ run, x, fate, y, step }));
  const nameOf = ({ fate, y }) => (y === null ? fate : `${fate}, at its last step`);
  return [...new Set(shown.map(nameOf))].map((name) => {
    const marks = shown.filter((mark) => nameOf(mark) === name).sort((a, b) => a.x - b.x);
    const [{ fate, y }] = marks;
    const names = (x) => marks.filter((mark) => mark.x === x).map((mark) => literal(mark.run)).join("<br>");
    const tell = (mark) => `${literal(mark.run)}<br><b>${rounded(mark.y)}</b> at step ${whole(mark.step)}, where it was ${fate}`;
    return {
      name, mode: "markers", hoverinfo: "text", showlegend: true,
      x: marks.map((mark) => mark.x),
      y: marks.map((mark) => mark.y ?? 0),
      hovertext: marks.map((mark) => (y === null ? `${names(mark.x)}<br><b>${fate}</b>` : tell(mark))),
      marker: { symbol: MARKS[fate], size: 10, color: marks.map((mark) => runs.get(mark.run).colour) },
      ...(y === null ? { yaxis: "y2" } : { meta: { unrest: 0 } }),
    };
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
  if (marks.some((trace) => trace.yaxis)) {
    layout.yaxis.domain = [0, 0.86];
    const strip = { tickvals: [0], ticktext: ["no result"], showgrid: false, zeroline: false, automargin: true };
    layout.yaxis2 = { domain: [0.9, 1], range: [-1, 1], fixedrange: true, ...strip };
  }
  const traces = [...chart.lines.flatMap((line) => resultTraces(chart, line, view)), ...marks];
  draw(chart.name, data.runs.some((run) => view.shows(run.name)) ? traces : [], layout, chart.note);
}
