// Connects the controls, the keyboard and the printer, and draws the page.

// Above this many lines in all, a chart is drawn only when it comes into sight.
const MOST_LINES_AT_ONCE = 400;

let drawnWidth;
let foldedBeforePrinting = [];
const isLarge = data.charts.reduce((sum, chart) => sum + chart.lines.length, 0) > MOST_LINES_AT_ONCE;
const painters = new Map(data.charts.map((chart) => [chart.name, (view) => (chart.against ? drawResults : drawCurves)(chart, view)]));
for (const [id, paint] of Object.entries({ timeline: drawTimeline, norms: drawNorms })) if (document.getElementById(id)) painters.set(id, paint);

const outOfDate = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    outOfDate.unobserve(target);
    painters.get(target.id)(currentView());
  }
});

function drawCharts() {
  const view = currentView();
  drawnWidth = document.querySelector("main").clientWidth;
  if (controls) controls.elements.window.value = view.smoothing ? `±${Math.round(100 * view.smoothing)}%` : "off";
  for (const part of document.querySelectorAll("[data-run]")) part.hidden = !view.shows(part.dataset.run);
  for (const [id, paint] of painters) {
    const chart = document.getElementById(id);
    if (isLarge && !isPrinting()) outOfDate.observe(chart);
    else if (!chart.closest("details:not([open])")) paint(view);
  }
}

function changeView({ target }) {
  // A zoom, and the reader's place, end when their axis gets another meaning.
  for (const chart of data.charts.filter((each) => target.name === "axis" && !each.against)) {
    zooms.delete(chart.name);
    cursors.delete(chart.name);
  }
  if (target.form?.id === "norm-controls") drawNorms(currentView());
  else if (target.form?.id === "row-controls") sortTables();
  else drawCharts();
  saveView();
}

// Without a clipboard, as on a page served over plain HTTP, the text is left selected.
async function copySettings({ target }) {
  const text = target.nextElementSibling;
  getSelection().selectAllChildren(text);
  const isCopied = await navigator.clipboard?.writeText(text.textContent).then(() => true, () => false);
  target.textContent = isCopied ? "Copied" : "Selected: press Ctrl+C";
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
for (const button of document.querySelectorAll(".copy")) button.addEventListener("click", copySettings);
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
  chart.addEventListener("keydown", (event) => chart.data && pressKey(chart, event));
  for (const type of ["focus", "keydown", "blur"]) {
    chart.addEventListener(type, () => controls?.classList.toggle("by-keyboard", chart.matches(":focus-visible")));
  }
  chart.addEventListener("blur", () => chart.data && leaveChart(chart));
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
