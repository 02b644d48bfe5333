// Each run's allocations along the clock, and how many ranks it had.

const MOST_ROW_LABELS = 40;

// Names on a y axis may take a share of the chart's width. In `lr=0.1,seed=2` the values tell more than the keys.
function rowTicks(id, names) {
  const most = 2 * Math.round(document.getElementById(id).clientWidth / 40);
  const fit = names.every((name) => name.length <= most);
  const tickvals = [...names.keys()].filter((row) => row % Math.ceil(names.length / MOST_ROW_LABELS) === 0);
  return { tickvals, ticktext: tickvals.map((row) => literal(shortened(fit ? names[row] : names[row].replace(/[^,/=]*=/g, ""), most))) };
}

function drawTimeline(view) {
  const rows = data.runs.filter((run) => view.shows(run.name) && run.allocations.length);
  const bars = rows.flatMap((run, row) => run.allocations.map((allocation) => ({ ...allocation, row, run: run.name })));
  const start = lowest(bars.map((bar) => bar.started));
  const [unit, name] = timeUnit(highest(bars.map((bar) => bar.started + bar.seconds)) - start);
  const tell = (bar) => [
    `${bar.run}: ${bar.reason}`,
    `job ${bar.job_id ?? "unknown"}, ${counted(bar.ranks, "rank")}`,
    bar.last_step >= bar.first_step ? `steps ${whole(bar.first_step)} to ${whole(bar.last_step)}` : "no step",
    `goodput ${Math.round((100 * bar.kept_seconds) / (bar.seconds || 1))}%`,
  ].map(literal).join("<br>");
  const traces = bars.length ? [{
    type: "bar", orientation: "h", width: 0.7, showlegend: false, hoverinfo: "text",
    y: bars.map((bar) => bar.row),
    base: bars.map((bar) => (bar.started - start) / unit),
    x: bars.map((bar) => bar.seconds / unit),
    marker: { color: bars.map((bar) => runs.get(bar.run).colour), opacity: 0.7 },
    hovertext: bars.map(tell),
  }] : [];
  for (const [number, reason] of [...new Set(bars.map((bar) => bar.reason))].entries()) {
    const own = bars.filter((bar) => bar.reason === reason);
    traces.push({
      name: literal(reason), mode: "markers", showlegend: true, cliponaxis: false, hoverinfo: "skip",
      x: own.map((bar) => (bar.started + bar.seconds - start) / unit),
      y: own.map((bar) => bar.row),
      marker: { symbol: symbolNumber(number), size: 9, color: NEUTRAL, line: { color: "white", width: 1 } },
    });
  }
  traces.push(...findingTraces(rows, (moment) => (moment - start) / unit));
  const xaxis = { title: { text: `Time since the first start (${name})` } };
  const yaxis = {
    ...rowTicks("timeline", rows.map((run) => run.name)),
    range: [Math.max(rows.length, 1) - 0.5, -0.5], showgrid: false, ticklabelstandoff: 8,
  };
  document.getElementById("timeline").style.height = `${Math.min(80 + 22 * rows.length, 900)}px`;
  draw("timeline", traces, { xaxis, yaxis, barmode: "overlay" });
  if (document.getElementById("sizes")) drawSizes(rows, (moment) => (moment - start) / unit, xaxis);
}

// Marks on the bars, at the moment at which each was found.
function findingTraces(rows, place) {
  const kinds = [
    {
      name: "clean audit", marker: { symbol: "line-ns-open", size: 9, color: "#111", line: { width: 1.5 } },
      of: (run) => run.allocations.flatMap((allocation) => allocation.audits ?? []),
      text: (audit) => `step ${whole(audit.step)}`,
    },
    {
      name: "wrong bits", marker: { symbol: "x", size: 13, color: "#111", line: { color: "white", width: 1 } },
      of: (run) => run.faults,
      text: (fault) => `step ${whole(fault.step)}, ${fault.node ? `rank ${fault.rank} on ${fault.node}` : "no node is blamed"}`,
    },
    {
      name: "slow node", marker: { symbol: "triangle-down", size: 13, color: "white", line: { color: "#111", width: 1 } },
      of: (run) => run.slowNodes,
      text: (slow) => `${slow.node}, ${slow.times_as_long} times as long from step ${whole(slow.first_step)} on`,
    },
  ];
  return kinds.flatMap(({ name, marker, of, text }) => {
    const found = rows.flatMap((run, row) => of(run).map((finding) => ({ finding, row, run: run.name })));
    if (!found.length) return [];
    return {
      mode: "markers", name, marker, showlegend: true, cliponaxis: false, hoverinfo: "text",
      x: found.map(({ finding }) => place(finding.time)),
      y: found.map(({ row }) => row),
      hovertext: found.map(({ finding, run }) => [`${run}: ${name}`, text(finding)].map(literal).join("<br>")),
    };
  });
}

// Between two allocations a run has no ranks.
function drawSizes(rows, place, xaxis) {
  const traces = rows.map((run) => {
    const y = run.allocations.flatMap(({ ranks }) => [0, ranks, ranks, 0]);
    return {
      mode: "lines", name: literal(run.name), line: { color: run.colour, width: 2 }, showlegend: true, y,
      x: run.allocations.flatMap(({ started, seconds }) => [started, started, started + seconds, started + seconds].map(place)),
      hoverinfo: "text",
      hovertext: y.map((ranks) => `${literal(run.name)}<br><b>${counted(ranks, "rank")}</b>`),
    };
  });
  const most = Math.max(1, highest(traces.flatMap((line) => line.y)));
  const yaxis = { title: { text: "Ranks" }, rangemode: "tozero", dtick: Math.max(1, 2 ** Math.ceil(Math.log2(most / 4))) };
  draw("sizes", traces, { xaxis, yaxis });
}
