// The heatmap of one run's weights or gradients: parameters by steps.

function drawNorms(view) {
  const choice = chosen("norms");
  for (const option of choice.options) option.disabled = !view.shows(option.value);
  if (!view.shows(choice.value)) choice.value = [...choice.options].find((option) => !option.disabled)?.value ?? choice.value;
  const tensor = chosen("tensor").value;
  const found = view.shows(choice.value) && JSON.parse(runs.get(choice.value).norms)[tensor];
  const { parameters, steps, log10 } = found || { parameters: [], steps: [], log10: [] };
  const tell = (name, value, step) =>
    `${literal(name)}<br><b>${value === null ? "zero or not finite" : `${rounded(10 ** value, 2)} at most`}</b>, up to step ${whole(step)}`;
  const heatmap = {
    type: "heatmap", x: steps, y: [...parameters.keys()], z: log10,
    colorscale: "Viridis",
    colorbar: { title: { text: "log₁₀" }, thickness: 12, outlinewidth: 0 },
    hoverinfo: "text",
    hovertext: log10.map((row, r) => row.map((value, i) => tell(parameters[r], value, steps[i]))),
  };
  const chart = document.getElementById("norms");
  chart.style.height = `${Math.min(720, 140 + 14 * parameters.length)}px`;
  chart.closest("figure").querySelector("figcaption b").textContent = `Mean absolute ${tensor} of ${choice.value}`;
  const yaxis = {
    title: { text: "Parameter" }, ...rowTicks("norms", parameters.map((name) => name.replace(/^model\.|\.weight$/g, ""))),
    autorange: "reversed", showgrid: false,
  };
  draw("norms", found ? [heatmap] : [], { xaxis: { title: { text: "Step" }, showgrid: false }, yaxis });
}
