// What the reader has chosen. It is kept in the address after the #, so that a reload or a link shows the same.

const forms = [...document.forms];
const controls = document.getElementById("controls");
const runBoxes = [...document.querySelectorAll("#controls [name=run]")];
const fields = forms.flatMap((form) => [...form.querySelectorAll("select, input:not([name=run])")]);
const folds = [...document.querySelectorAll("details[data-key]")];

// By a chart's id: {x, y}, each the lowest and highest value in sight, or absent.
const zooms = new Map();
// By a table's id: {column, descending}, with the column's heading.
const sortings = new Map();

const valueOf = (field) => (field.type === "checkbox" ? String(Number(field.checked)) : field.value);
const defaults = new Map([...fields.map((field) => [field, valueOf(field)]), ...folds.map((fold) => [fold, fold.open])]);
const chosen = (name) => fields.find((field) => field.name === name);
const isPrinting = () => document.documentElement.classList.contains("printing");

function currentView() {
  const hidden = new Set(runBoxes.filter((box) => !box.checked).map((box) => box.value));
  return {
    axis: chosen("axis")?.value ?? "step",
    logX: chosen("logX")?.checked,
    logY: chosen("logY")?.checked,
    marks: chosen("marks")?.checked,
    smoothing: (chosen("smoothing")?.value ?? 0) / 100,
    shows: (name) => !hidden.has(name),
  };
}

function saveView() {
  if (isPrinting()) return;
  const address = new URLSearchParams();
  for (const field of fields) if (valueOf(field) !== defaults.get(field)) address.set(field.name, valueOf(field));
  for (const box of runBoxes) if (!box.checked) address.append("hide", box.value);
  for (const fold of folds) if (fold.open !== defaults.get(fold)) address.append("toggle", fold.dataset.key);
  for (const [id, { column, descending }] of sortings) address.set(`sort.${id}`, `${descending ? "-" : ""}${column}`);
  for (const [id, zoom] of zooms) {
    for (const [axis, range] of Object.entries(zoom)) address.set(`${axis}.${id}`, range.join("~"));
  }
  history.replaceState(null, "", String(address) ? `#${address}` : location.href.split("#")[0]);
}

// The address may be that of an earlier report, or mistyped. What does not fit this report is ignored.
function loadView() {
  const address = new URLSearchParams(location.hash.slice(1));
  for (const field of fields) {
    const value = address.get(field.name) ?? defaults.get(field);
    if (field.type === "checkbox") field.checked = value === "1";
    else field.value = value;
    if (field.type !== "checkbox" && field.value !== value) field.value = defaults.get(field);
  }
  for (const box of runBoxes) box.checked = !address.has("hide", box.value);
  for (const fold of folds) fold.open = defaults.get(fold) !== address.has("toggle", fold.dataset.key);
  zooms.clear();
  sortings.clear();
  for (const [key, value] of address) {
    const [kind, id] = key.split(".");
    const range = value.split("~").map(Number);
    if (kind === "sort") sortings.set(id, { column: value.replace(/^-/, ""), descending: value.startsWith("-") });
    else if (["x", "y"].includes(kind) && range.length === 2 && range.every(Number.isFinite) && range[0] !== range[1]) {
      zooms.set(id, { ...zooms.get(id), [kind]: range });
    }
  }
}
