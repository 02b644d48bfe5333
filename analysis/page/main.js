// Connects the controls, the keyboard and the printer, and draws the page.

let drawnWidth;
let foldedBeforePrinting = [];

function drawCharts() {
  const view = currentView();
  drawnWidth = document.querySelector("main").clientWidth;
  if (controls) controls.elements.window.value = view.smoothing ? `±${Math.round(100 * view.smoothing)}%` : "off";
  for (const chart of data.charts) {
    if (!document.getElementById(chart.name).closest("details:not([open])")) (chart.against ? drawResults : drawCurves)(chart, view);
  }
  if (document.getElementById("timeline")) drawTimeline(view);
  if (document.getElementById("norms")) drawNorms(view);
}

function changeView({ target }) {
  // A zoom ends when its axis gets another meaning.
  if (target.name === "axis") for (const chart of data.charts) if (!chart.against) zooms.delete(chart.name);
  if (target.form?.id === "norm-controls") drawNorms(currentView());
  else drawCharts();
  saveView();
}

function switchAll(event, on) {
  for (const box of runBoxes) box.checked = on;
  changeView(event);
}

function showAddress() {
  loadView();
  sortTables();
  drawCharts();
}

// A chart keeps the width that it was drawn at, so the page takes the paper's width before the browser prints it.
function startPrinting() {
  if (isPrinting()) return;
  document.documentElement.classList.add("printing");
  foldedBeforePrinting = [...document.querySelectorAll("details:not([open])")];
  for (const fold of foldedBeforePrinting) fold.open = true;
  splitWideTables();
  drawCharts();
}

function endPrinting() {
  for (const fold of foldedBeforePrinting) fold.open = false;
  joinWideTables();
  document.documentElement.classList.remove("printing");
  drawCharts();
}

for (const heading of document.querySelectorAll(".sortable th")) heading.addEventListener("click", () => sortBy(heading));
for (const form of forms) form.addEventListener("change", changeView);
controls?.elements.all?.addEventListener("click", (event) => switchAll(event, true));
controls?.elements.none?.addEventListener("click", (event) => switchAll(event, false));
for (const fold of folds) {
  fold.addEventListener("toggle", () => {
    if (fold.open && fold.querySelector(".chart")) drawCharts();
    saveView();
  });
}
for (const chart of document.querySelectorAll(".chart")) {
  chart.addEventListener("keydown", (event) => pressKey(chart, event));
  chart.addEventListener("blur", () => leaveChart(chart));
  for (const button of chart.closest("figure").querySelectorAll("[data-action]")) {
    const reset = () => {
      chart.focus(); // The button is about to disappear.
      setZoom(chart.id, {});
    };
    button.addEventListener("click", button.dataset.action === "reset" ? reset : () => download(chart, button.dataset.action));
  }
}
addEventListener("focusin", uncoverFocus);
addEventListener("hashchange", showAddress);
addEventListener("beforeprint", startPrinting);
addEventListener("afterprint", endPrinting);
showAddress();
new ResizeObserver(([{ target }]) => target.clientWidth === drawnWidth || requestAnimationFrame(drawCharts)).observe(document.querySelector("main"));
