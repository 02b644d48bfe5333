// Saves a chart as it is shown, with what the page otherwise says around it: a title, notes, axis titles and a legend.

const LEGEND_ENTRY_HEIGHT = 20;

function download(chart, format) {
  const title = chart.closest("figure").querySelector("figcaption b").textContent;
  const { xaxis, yaxis } = chart.layout;
  const entries = chart.data.filter((trace) => trace.showlegend);
  const words = `${data.name} ${title} against ${plain(xaxis.title.text)}`;
  const layout = {
    ...chart.layout,
    title: { text: literal(`${data.name}: ${title}`), x: 0.02, subtitle: { text: literal(drawings.get(chart.id).note) } },
    yaxis: { title: { text: literal(title) }, ...yaxis },
    margin: { l: 70, r: 20, t: 70, b: 50 },
    showlegend: entries.length > 0,
    legend: { traceorder: "normal" },
  };
  Plotly.downloadImage({ data: chart.data, layout }, {
    format,
    filename: words.toLowerCase().match(/[\p{L}\p{N}]+/gu).join("-"),
    width: 760 + 7 * Math.max(0, ...entries.map((trace) => trace.name.length)),
    height: Math.max(480, chart.clientHeight, 120 + LEGEND_ENTRY_HEIGHT * entries.length),
    scale: format === "png" ? 2 : 1,
  });
}
