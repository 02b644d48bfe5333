// Sorts the tables, and fits them to paper.

const NUMBER = /((?:(?<=^|[=\s\[,])-)?\d+(?:\.\d+)?(?:e[+-]?\d+)?)/;
const tables = [...document.querySelectorAll("table.sortable")];
const firstOrders = new Map(tables.map((table) => [table, [...table.tBodies[0].rows]]));

// The numbers within a text are compared as numbers, so `lr=3e-05` comes before `lr=0.001`, and that before `lr=0.01`.
function compareTexts(a, b) {
  const [left, right] = [a.split(NUMBER), b.split(NUMBER)];
  for (let i = 0; i < Math.min(left.length, right.length); i++) {
    const order = i % 2 ? left[i] - right[i] : left[i].localeCompare(right[i], "en");
    if (order) return order;
  }
  return left.length - right.length;
}

function sortTables() {
  for (const table of tables) {
    table.classList.toggle("folded", document.forms["row-controls"]?.elements.allRows.checked === false);
    const { column, descending } = sortings.get(table.id) ?? {};
    const headings = [...table.tHead.rows[0].cells];
    const index = headings.findIndex((heading) => heading.textContent === column);
    for (const heading of headings) heading.ariaSort = heading === headings[index] ? (descending ? "descending" : "ascending") : null;
    const value = (row) => row.cells[index].dataset.value ?? row.cells[index].textContent;
    // Gaps go last in both directions.
    const compare = (a, b) => (a === "" || b === "" ? (a === "") - (b === "") : (descending ? -1 : 1) * compareTexts(a, b));
    const rows = firstOrders.get(table);
    table.tBodies[0].append(...(index < 0 ? rows : rows.toSorted((a, b) => compare(value(a), value(b)))));
  }
}

function sortBy(heading) {
  sortings.set(heading.closest("table").id, { column: heading.textContent, descending: heading.ariaSort === "ascending" });
  sortTables();
  saveView();
}

// Paper does not scroll. A table that is too wide is shown as several, each with its first column and some of the others.
function splitWideTables() {
  for (const table of document.querySelectorAll("table")) {
    const room = table.parentNode.clientWidth;
    if (table.offsetWidth <= room) continue;
    const [first, ...others] = [...table.rows[0].cells].map((cell) => cell.getBoundingClientRect().width);
    const pieces = [];
    for (const [index, width] of others.entries()) {
      if (!pieces.length || pieces.at(-1).width + width > room) pieces.push({ columns: [0], width: first });
      pieces.at(-1).columns.push(index + 1);
      pieces.at(-1).width += width;
    }
    table.after(...pieces.map(({ columns, width }) => {
      const piece = Object.assign(table.cloneNode(true), { id: "", className: "piece" });
      for (const row of piece.rows) row.replaceChildren(...columns.map((column) => row.cells[column]));
      piece.style.zoom = Math.min(1, room / width);
      return piece;
    }));
    table.hidden = true;
  }
}

function joinWideTables() {
  for (const piece of document.querySelectorAll("table.piece")) piece.remove();
  for (const table of document.querySelectorAll("table")) table.hidden = false;
}
