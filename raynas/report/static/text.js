// Putting a run's names and numbers on the page. Whatever they hold, they stay text.
"use strict";

const find = (selector) => document.querySelector(selector);
const isNumber = (value) => typeof value === "number";

/** Strings among the children become text nodes, never markup. */
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Plotly reads tags, entities and %{templates} in any text that it is given. */
const literal = (text) => String(text).replace(/[&<>%$]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const clipped = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

/** A hover label, whose long lines break after a comma or a plus where they have one. */
function hoverText(...lines) {
  const broken = (line) => clipped(line, 600).match(/.{1,64}$|.{20,64}[,+] ?|.{1,64}/gsu) ?? [];
  return lines.flatMap(broken).map(literal).join("<br>");
}

const GROUPED = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

function figure(value) {
  if (!isNumber(value)) return value === undefined ? "" : String(value);
  const size = Math.abs(value);
  if (size < 1e15 && (Number.isInteger(value) || size >= 1e4)) return GROUPED.format(value);
  return size < 1e-3 ? value.toExponential(2) : value.toPrecision(4);
}

function duration(seconds) {
  if (seconds < 90) return `${Number(seconds.toPrecision(2))} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** Redrawing what has not changed would drop the reader's selection and close what is open. */
function replace(node, content, children) {
  const key = JSON.stringify(content);
  if (node.key !== key) node.replaceChildren(...children());
  node.key = key;
}

/** A table's row that a click or Enter picks. */
function pickable(onclick, isPicked, cells) {
  const onkeydown = (event) => event.key === "Enter" && onclick();
  return element("tr", { tabIndex: 0, onclick, onkeydown, ariaCurrent: String(isPicked) }, ...cells);
}

/** `columns` are [title, class] pairs. With `pick`, a row can be clicked; `picked` is its place. */
function table(node, columns, texts, pick, picked) {
  const cells = (tag, row) => row.map((text, place) => element(tag, { className: columns[place][1] ?? "" }, text));
  const line = (row, place) =>
    pick ? pickable(() => node.pick(place), place === picked, cells("td", row)) : element("tr", {}, ...cells("td", row));
  node.pick = pick;
  replace(node, [columns, texts, picked], () => {
    const head = element("tr", {}, ...cells("th", columns.map(([title]) => title)));
    return [element("table", {}, head, ...texts.map(line))];
  });
}

/** Fills a menu and gives its value: the reader's, if they chose one that is still there. */
function menu(selector, names, usual) {
  const select = find(selector);
  replace(select, names, () => names.map((name) => new Option(name, name)));
  select.value = names.includes(select.chosen) ? select.chosen : usual;
  return select.value;
}

/** Shows or hides a section, and gives it if it is shown. */
function section(id, isShown) {
  const node = find(`#${id}`);
  node.hidden = !isShown;
  return isShown ? node : null;
}
