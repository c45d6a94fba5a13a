// Search, filter and sort for the long table. The page is complete without this script.
"use strict";

const section = document.getElementById("items");
const search = document.getElementById("search");
const view = document.getElementById("view");
const body = section.querySelector("tbody");
const rows = [...body.rows].map((element) => ({
  element,
  text: [...element.cells].map((cell) => cell.textContent).join(" ").toLowerCase(),
  findings: element.dataset.findings?.split(" ") ?? [],
}));
const oneFinding = new Option();

function inView(row) {
  if (oneFinding.selected) return row.findings.includes(oneFinding.value);
  if (view.value === "flagged") return row.findings.length > 0;
  // A search looks through the rows that this view leaves out too.
  if (view.value === "main") return search.value.trim() !== "" || !row.element.classList.contains("minor");
  return !view.value || row.element.classList.contains(view.value);
}

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  let shown = 0;
  for (const row of rows) {
    row.element.hidden = !(inView(row) && words.every((word) => row.text.includes(word)));
    shown += !row.element.hidden;
  }
  document.getElementById("count").value = `${shown.toLocaleString("en")} of ${rows.length.toLocaleString("en")}`;
}

function magnitude(text) {
  const [, number, prefix] = text.match(/^(\S*) ?([kMGT]?)/);
  return (parseFloat(number) || 0) * 1000 ** (prefix ? "kMGT".indexOf(prefix) + 1 : 0);
}

// A click sorts, a second one reverses, and a third restores the graph's order.
function sortBy(heading) {
  const numeric = heading.classList.contains("number");
  const orders = numeric ? ["descending", "ascending"] : ["ascending", "descending"];
  const order = orders[orders.indexOf(heading.ariaSort) + 1] ?? null;
  for (const other of heading.parentElement.cells) other.ariaSort = other === heading ? order : null;
  const collator = new Intl.Collator("en", { numeric: true });
  const compare = numeric ? (a, b) => magnitude(a) - magnitude(b) : collator.compare;
  const sign = { ascending: 1, descending: -1 }[order] ?? 0;
  const cell = (row) => row.element.cells[heading.cellIndex].textContent;
  const sorted = [...rows].sort((a, b) => sign * compare(cell(a), cell(b)));
  body.replaceChildren();
  for (const row of sorted) body.append(row.element);
}

document.addEventListener("click", ({ target }) => {
  const heading = target.closest("#items th");
  const link = target.closest("[data-finding], [data-node]");
  if (heading) sortBy(heading);
  if (!link) return;
  search.value = link.dataset.node ?? "";
  view.value = "";
  if (link.dataset.finding) {
    oneFinding.value = link.dataset.finding;
    oneFinding.text = link.parentElement.querySelector("h3").lastChild.textContent;
    view.add(oneFinding);
    oneFinding.selected = true;
  }
  filter();
  section.scrollIntoView();
});
search.addEventListener("input", filter);
view.addEventListener("change", filter);
filter();
