// Every row of the run: keeping them by column, filtering and sorting them, and their table.
"use strict";

const STATUSES = ["ok", "infeasible", "pruned", "failed", "stale", "outside", "unfinished"];
const ROW_HEIGHT = 27; // As in page.css.
const DRAWN_ROWS = 40; // The rest of the table is empty space, until it is scrolled to.
const MOST_HEIGHT = 1e7; // Browsers draw no taller element.
const GROUPS = ["metrics", "choices", "others"];

/** Columns are lists with a value for each row, or null. A row's number is its index plus 1. */
const rows = { version: "", statuses: [], trials: [], metrics: new Map(), choices: new Map(), others: new Map() };
let sorting = null; // {name, sign}. Without it, the best come first.
let listed = []; // The indices that pass the filter, in order.

/** Takes in what table.py made. */
function addRows(table) {
  const { start, statuses, trials } = table;
  const joined = (old, added) => old.slice(0, start).concat(Array(Math.max(start - old.length, 0)).fill(null), added);
  Object.assign(rows, { version: table.version, statuses: joined(rows.statuses, statuses), trials: joined(rows.trials, trials) });
  for (const group of GROUPS) {
    const [old, added] = [start ? rows[group] : new Map(), new Map(table[group])];
    const column = (name) => joined(old.get(name) ?? [], added.get(name) ?? statuses.map(() => null));
    rows[group] = new Map(unique([...old.keys(), ...added.keys()]).map((name) => [name, column(name)]));
  }
}

/** The values of one row in a group of columns. */
const valuesAt = (group, index) =>
  Object.fromEntries([...rows[group]].map(([name, values]) => [name, values[index]]).filter(([, x]) => x !== null));

/** The table's columns by name: the objectives first, then the choices. */
function columnsOf(view) {
  const front = new Set(view.front);
  const judged = [...objectivesOf(view), ...limitsOf(view.goal).map((limit) => limit.name)];
  const first = judged.flatMap((name) => [name, `${name}_sem`]).concat("repeats");
  return new Map([
    ["row", rows.statuses.map((_, index) => index + 1)],
    ["status", rows.statuses.map((status, index) => (front.has(index + 1) ? "front" : STATUSES[status]))],
    ...first.filter((name) => rows.metrics.has(name)).map((name) => [name, rows.metrics.get(name)]),
    ...rows.choices,
    ...rows.others,
    ...rows.metrics,
  ]);
}

const COMPARISONS = {
  "<": (a, b) => a < b,
  "<=": (a, b) => a <= b,
  ">": (a, b) => a > b,
  ">=": (a, b) => a >= b,
};

/** A test of a row's index for each term, such as `lr<0.01` or `adam`. It throws for a bad one. */
function testsOf(text, columns, failures) {
  const terms = text.replace(/\s*(<=|>=|!=|==?|<|>)\s*/g, "$1").match(/(?:[^\s"]|"[^"]*")+/g) ?? [];
  const lower = (value) => String(value).toLowerCase();
  return terms.map((quoted) => {
    const term = quoted.replaceAll('"', "");
    const [, given, sign, wanted] = term.match(/^(.+?)(<=|>=|!=|==?|<|>)(.*)$/s) ?? [];
    if (!sign) {
      const texts = [...columns.values()].filter((values) => values.some((x) => typeof x === "string"));
      return (at) => texts.some((values) => typeof values[at] === "string" && lower(values[at]).includes(lower(term)));
    }
    const values = columns.get(given) ?? columns.get([...columns.keys()].find((name) => lower(name) === lower(given)));
    if (!values && given === "failure") {
      const numbers = new Set(failures[wanted - 1]?.rows);
      return (at) => numbers.has(at + 1);
    }
    if (!values) throw new Error(`There is no column ${given}.`);
    if (!wanted) return () => true;
    const number = Number(wanted.replace(/,(?=\d{3}(\D|$))/g, ""));
    if (sign in COMPARISONS) {
      if (Number.isNaN(number)) throw new Error(`${wanted} is not a number.`);
      return (at) => isNumber(values[at]) && COMPARISONS[sign](values[at], number);
    }
    const names = values === columns.get("status") && lower(wanted) === "ok" ? ["ok", "front"] : [lower(wanted)];
    const equals = (x) => (isNumber(x) ? x === number || Number(x.toPrecision(4)) === number : names.includes(lower(x)));
    return (at) => equals(values[at]) !== (sign === "!=");
  });
}

/** Empty cells come last in either direction, and text after numbers. */
function byColumn(values, sign) {
  const kind = (value) => (isNumber(value) ? 0 : value === null ? 2 : 1);
  return (a, b) => {
    const [x, y] = [values[a], values[b]];
    return kind(x) - kind(y) || (x < y ? -sign : x > y ? sign : 0);
  };
}

function bestFirst(view, columns) {
  const statuses = columns.get("status");
  const tier = (at) => (statuses[at] === "front" ? 0 : statuses[at] === "ok" ? 1 : 2);
  const byScore = byColumn(columns.get(objectivesOf(view)[0]) ?? [], view.goal.maximize.length ? -1 : 1);
  return (a, b) => tier(a) - tier(b) || byScore(a, b);
}

/** Filters and sorts the rows. `onSort` and `onPick` are called for clicks. */
function listRows(view, onSort, onPick) {
  const node = section("table", view.goal && rows.statuses.length);
  if (!node) return;
  const columns = columnsOf(view);
  let problem = "";
  listed = rows.statuses.map((_, index) => index);
  try {
    const tests = testsOf(find("#filter").value, columns, view.failures);
    listed = listed.filter((at) => tests.every((test) => test(at)));
  } catch (error) {
    problem = `${error.message} The filter is ignored.`;
  }
  if (!columns.has(sorting?.name)) sorting = null;
  listed.sort(sorting ? byColumn(columns.get(sorting.name), sorting.sign) : bestFirst(view, columns));
  node.querySelector(".note").textContent = problem || `${figure(listed.length)} of ${figure(rows.statuses.length)} rows`;
  Object.assign(node, { columns, onPick });
  const heading = ([name, values]) => {
    const sign = sorting?.name === name ? sorting.sign : 0;
    const onclick = () => {
      sorting = sign < 0 ? null : { name, sign: sign ? -1 : 1 };
      node.querySelector(".rows").scrollTop = 0;
      onSort();
    };
    const ariaSort = ["descending", "none", "ascending"][sign + 1];
    const className = isNumber(values.find((value) => value !== null)) ? "number" : "";
    return element("th", { ariaSort, className }, element("button", { onclick }, name));
  };
  replace(node.querySelector("thead"), [[...columns.keys()], sorting], () => [element("tr", {}, ...[...columns].map(heading))]);
}

const stride = () => Math.min(ROW_HEIGHT, MOST_HEIGHT / listed.length);

/** Draws the rows that are scrolled into view. */
function drawRows(pickedNumber) {
  const node = find("#table");
  if (node.hidden) return;
  const first = Math.max(Math.min(Math.floor(node.querySelector(".rows").scrollTop / stride()) - 5, listed.length - DRAWN_ROWS), 0);
  const drawn = listed.slice(first, first + DRAWN_ROWS);
  const cells = drawn.map((at) => [...node.columns.values()].map((values) => values[at]));
  const gap = (count) => element("tr", { style: `height: ${count * stride()}px` });
  const cell = (value) => element("td", { className: isNumber(value) ? "number" : "" }, figure(value ?? undefined));
  const row = (at, place) => pickable(() => node.onPick(at + 1), at + 1 === pickedNumber, cells[place].map(cell));
  replace(node.querySelector("tbody"), [first, listed.length, cells, pickedNumber], () => [
    gap(first),
    ...drawn.map(row),
    gap(listed.length - first - drawn.length),
  ]);
}

/** Scrolls the table, and not the page, until that row is in view. */
function revealRow(number) {
  const [box, place] = [find("#table .rows"), listed.indexOf(number - 1)];
  const top = place * stride();
  if (place >= 0 && (top < box.scrollTop || top > box.scrollTop + box.clientHeight - 2 * ROW_HEIGHT)) {
    box.scrollTop = top - box.clientHeight / 2;
  }
}
