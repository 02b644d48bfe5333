// The charts that have steps, tokens, FLOPs or time on their x axis.

const Y_AXES = { learning_rate: { exponentformat: "e" }, mfu: { tickformat: ".1~%" }, throughput: { rangemode: "tozero" } };
const EVENT_SYMBOLS = { interruption: "diamond", rollback: "triangle-left", end: "square" };
const LABEL_SIDES = { interruption: "top right", rollback: "bottom left", end: "top left" };
const MOST_LABELLED_EVENTS = 6;
// With more lines than this, pointing reads only the nearest.
const MOST_READ_TOGETHER = 30;
const SHARE_AXIS = { autorangeoptions: { clipmin: -0.03, clipmax: 1.03 } };

const placed = (run, steps, view) => steps.map((step) => AXES[view.axis].at(run, step));

function curveTraces(line, view) {
  const run = runs.get(line.runs[0]);
  const [x, label] = [placed(run, line.x, view), literal(line.label)];
  const smoothed = line.means && view.smoothing ? smooth(line.means, view.smoothing) : null;
  const hovertext = line.x.map((step, i) => {
    const error = line.spread?.[i] == null ? "" : ` ± ${rounded(line.spread[i], 2)}`;
    const place = view.axis === "step" ? "" : ` (${AXES[view.axis].tell(x[i])})`;
    const average = smoothed ? `, smoothed ${rounded(interpolate(smoothed.x, smoothed.y, step), 4)}` : "";
    return `${label}: <b>${rounded(line.y[i])}</b>${error} at step ${whole(step)}${place}${average}`;
  });
  if (!smoothed) return [lineTrace(line, x, line.y, { hovertext, ...(line.spread && { error_y: errorBars(line, line.spread) }) })];
  const faint = { opacity: 0.25, mode: "lines", line: { color: run.colour, width: 1 }, showlegend: false };
  return [
    lineTrace(line, x, line.y, { hovertext, ...faint }),
    lineTrace(line, placed(run, smoothed.x, view), smoothed.y, { hoverinfo: "skip" }),
  ];
}

// Each seed is placed by its own clock, and the mean is taken at equal x.
function seedTraces(line, source, view) {
  const seeds = source.lines
    .filter((own) => own.style === "solid" && line.runs.includes(own.runs[0]) && view.shows(own.runs[0]))
    .map((own) => ({ own, x: placed(runs.get(own.runs[0]), (own.means ?? own).x, view), y: (own.means ?? own).y }));
  if (!seeds.length) return [];
  const columns = sideBySide(seeds);
  const [x, means, spreads] = [columns.map((c) => c.x), columns.map((c) => mean(c.values)), columns.map((c) => deviation(c.values))];
  const hovertext = columns.map(({ values }, i) => {
    const spread = values.length > 1 ? ` ± ${rounded(spreads[i], 2)}` : "";
    return `${literal(line.label)}: <b>${rounded(means[i])}</b>${spread} at ${AXES[view.axis].tell(x[i])}, ${counted(values.length, "seed")}`;
  });
  const quiet = { mode: "lines", hoverinfo: "skip", showlegend: false };
  const edge = (sign, rest) => lineTrace(line, x, means.map((y, i) => y + sign * spreads[i]), { ...quiet, line: { width: 0 }, ...rest });
  const colour = runs.get(line.runs[0]).colour;
  // Seeds take the same steps, but not the same time.
  const apart = view.axis === "seconds" ? seeds : [];
  return [
    edge(-1),
    edge(1, { fill: "tonexty", fillcolor: `${colour}30` }),
    ...apart.map((seed) => lineTrace(seed.own, seed.x, seed.y, { ...quiet, line: { color: colour, width: 0.6 } })),
    lineTrace(line, x, means, { hovertext }),
  ];
}

function eventTraces(lines, view) {
  const eventsOf = (line) => runs.get(line.runs[0]).events;
  const marked = lines.filter((line) => line.style === "solid" && eventsOf(line).length);
  const isLabelled = lines.filter((line) => line.style === "solid").length === 1 && marked.flatMap(eventsOf).length <= MOST_LABELLED_EVENTS;
  return marked.map((line) => {
    const [run, events, curve] = [runs.get(line.runs[0]), eventsOf(line), line.means ?? line];
    const steps = events.map((event) => Math.min(event.step, line.x.at(-1)));
    return lineTrace(line, placed(run, steps, view), steps.map((step) => interpolate(curve.x, curve.y, step)), {
      text: events.map((event) => literal(event.text)),
      hovertext: events.map((event) => `${literal(line.label)}: <b>${literal(event.text)}</b> at step ${whole(event.step)}`),
      mode: isLabelled ? "markers+text" : "markers",
      textposition: events.map((event) => LABEL_SIDES[event.kind]),
      marker: { symbol: events.map((event) => EVENT_SYMBOLS[event.kind]), size: 8, color: "white", line: { color: run.colour, width: 1.6 } },
      showlegend: false,
      meta: {},
    });
  });
}

// Where runs tie, the earlier one gets the larger marker, so that each shows as a ring around the next.
function uncoverTies(traces) {
  const above = new Map();
  for (const trace of traces.filter((each) => each.mode === "lines+markers").toReversed()) {
    const size = trace.marker.size;
    trace.marker.size = trace.x.map((x, i) => {
      const [place, ties] = [`${x} ${trace.y[i]}`, above.get(`${x} ${trace.y[i]}`) ?? 0];
      above.set(place, ties + 1);
      return size + 5 * Math.min(ties, 5);
    });
    Object.assign(trace.marker, { opacity: 1, line: { width: 0 } });
  }
}

function drawCurves(chart, view) {
  const lines = chart.lines.filter((line) => line.runs.some(view.shows));
  const source = data.charts.find((other) => `seeds_${other.name}` === chart.name);
  const traces = lines.flatMap((line) => (source ? seedTraces(line, source, view) : curveTraces(line, view)));
  traces.sort((a, b) => (a.opacity ?? 1) - (b.opacity ?? 1)); // No run's noise covers another's mean.
  if (!["loss", "training"].includes(chart.section)) uncoverTies(traces);
  if (["loss", "reward"].includes(chart.name) && view.marks) traces.push(...eventTraces(lines, view));
  const xaxis = { title: { text: AXES[view.axis].title }, type: view.logX ? "log" : "linear" };
  if (view.axis === "flops") xaxis.exponentformat = "power";
  if (traces.every((trace) => trace.x.length === 1)) xaxis.rangemode = "tozero"; // Or it would count in halves of a step.
  const yaxis = { type: view.logY ? "log" : "linear", ...(chart.is_share && !view.logY && SHARE_AXIS), ...Y_AXES[chart.name] };
  const together = { hovermode: "x unified", xaxis: { ...xaxis, spikethickness: 1, spikecolor: NEUTRAL, unifiedhovertitle: { text: " " } } };
  const isSmoothed = view.smoothing && lines.some((line) => line.means);
  const smoothing = isSmoothed ? `smoothed over ±${Math.round(100 * view.smoothing)}% of the step; faint: as measured` : "";
  const note = [smoothing, chart.note].filter(Boolean).join("; ");
  draw(chart.name, traces, { xaxis, yaxis, ...(lines.length <= MOST_READ_TOGETHER && together) }, note);
}
