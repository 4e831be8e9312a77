// The picked row: its address in the page's URL, which outlasts a reload, and what is said of it.
"use strict";

const remembered = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function remember(address) {
  const { run } = remembered();
  history.replaceState(null, "", `#${new URLSearchParams({ ...(run && { run }), ...address })}`);
}

/** Of a point or a curve. A finalist goes by its choices, as its place may yet change. */
function addressOf({ kind, label, number, trial }) {
  if (kind === "finalist" || kind === "true") return { [kind]: label };
  return number ? { row: number } : { trial };
}

const isSame = (one, other) => JSON.stringify(addressOf(one)) === JSON.stringify(addressOf(other));

/** The first of the front or, if it lost to another when both were trained, the winner. */
function bestPoint(view) {
  return view.best_is_finalist ? view.finalists[0] : view.points.find((point) => point.kind === "front");
}

/** Any row as a point, also one that has no score or was thinned out. */
function pointOfRow(view, number) {
  const drawn = view.points.find((point) => point.number === number);
  if (drawn || rows.statuses[number - 1] === undefined) return drawn;
  const [metrics, choices, { arch, step }] = GROUPS.map((group) => valuesAt(group, number - 1));
  const pairs = Object.entries(choices).map(([name, value]) => `${name}=${figure(value)}`);
  const kind = view.front.includes(number) ? "front" : STATUSES[rows.statuses[number - 1]];
  const numbers = Object.entries(metrics).filter(([, value]) => isNumber(value));
  return { kind, number, step, label: (arch ? [arch, ...pairs] : pairs).join(", "), metrics: Object.fromEntries(numbers) };
}

/** A trial that is still running, by its latest step. */
function pointOfCurve(curve) {
  const latest = Object.entries(curve?.metrics ?? {}).map(([name, values]) => [name, values.findLast(isNumber)]);
  return curve && { ...curve, choices: {}, metrics: Object.fromEntries(latest), step: curve.steps.at(-1) };
}

/** What the address names in the latest view, or else the best. */
function pickedPoint(view) {
  const address = remembered();
  const ended = address.trial ? rows.trials.indexOf(Number(address.trial)) + 1 : 0;
  const isNamed = (each) => Object.entries(addressOf(each)).every(([key, value]) => String(value) === address[key]);
  const point =
    pointOfRow(view, Number(address.row ?? ended)) ??
    [...view.finalists, ...view.true_front].find(isNamed) ??
    pointOfCurve(view.curves.find(isNamed));
  return point ? { ...point, isChosen: true } : bestPoint(view);
}

/** A report lies in its run directory. This gives that, if it is not where it was written. */
function movedTo(view) {
  const path = location.protocol === "file:" ? decodeURIComponent(location.pathname) : "";
  const folder = path.match(/^(?:\/(?=[A-Za-z]:))?(.*)\/report\.html$/s)?.[1];
  return folder && folder !== view.path ? folder : undefined;
}

function exportCommand(view, point) {
  const options = point.number && view.exportable.includes(point.number) ? `--row ${point.number}` : point.options;
  if (options === undefined) return null;
  const run = (movedTo(view) ?? view.name).replace(/^-/, "./-");
  const quoted = /^[\w@%+=:,./-]+$/.test(run) ? run : `'${run.replaceAll("'", `'"'"'`)}'`;
  return ["raynas export", quoted, options, !view.has_config && "--config CONFIG", "-o model.onnx"].filter(Boolean).join(" ");
}

function commandBox(command) {
  const code = element("code", {}, command);
  const onclick = ({ target }) => {
    getSelection().selectAllChildren(code); // The clipboard API is withheld from plain HTTP.
    if (document.execCommand("copy")) target.textContent = "Copied";
  };
  return element("div", { className: "command" }, code, element("button", { onclick }, "Copy"));
}

function showPicked(view, point) {
  const command = point && exportCommand(view, point);
  replace(find("#picked"), [point, command], () => {
    const note = (text) => element("p", { className: "note" }, text);
    if (!point) return [note("No result is within the limits and at its end. Click any point.")];
    const metrics = Object.entries(point.metrics).map(([name, value]) => `${name} ${figure(value)}`);
    const prior = rows.others.get("prior")?.[point.number - 1];
    const hints = [
      command && !view.has_config && "CONFIG is a Python file that sets this run's search.",
      point.kind === "stale" && (prior ? `It is from the prior ${prior}.` : "It was scored before an edit."),
      !command && (view.has_network || view.keeps_weights) && "The run has no weights of this network to export.",
      !point.isChosen && "This is the best. Click any point, row or curve for another.",
    ].filter(Boolean);
    return [
      element("p", {}, element("b", {}, `${heading(point)}: `), element("code", {}, point.label)),
      note(metrics.join(" · ")),
      ...(command ? [commandBox(command)] : []),
      ...(hints.length ? [note(hints.join(" "))] : []),
    ];
  });
}
