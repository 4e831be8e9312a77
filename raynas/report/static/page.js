// The page's texts and tables, and keeping it up to date.
"use strict";

const POLL_MS = 400;
const REST_MS = 900; // After a drawing, since the search may need this machine.
const MOST_ROWS = 200;

let view = JSON.parse(find("#view").textContent);
const isLive = view === null;
let activity = null;
let picked = null; // Until a click, the best is shown.

/** The first of the front or, if it lost to another when both were trained, the winner. */
function bestPoint() {
  return view.best_is_finalist ? view.finalists[0] : view.points.find((point) => point.kind === "front");
}

function showSummary() {
  const { goal, counts, progress } = view;
  document.title = `${view.name} · raynas`;
  find("#name").textContent = view.name;
  const aims = ["maximize", "minimize"].filter((side) => goal?.[side].length);
  const limits = goal ? limitsOf(goal).map((limit) => limit.text) : [];
  find("#goal").textContent = [...aims.map((s) => `${s} ${goal[s].join(", ")}`), ...limits].join(" · ");

  const [first, second] = objectivesOf(view);
  const best = bestPoint();
  const total = Object.values(counts).reduce((sum, count) => sum + count);
  const share = second !== undefined && progress && view.true_front.length && progress.values.at(-1);
  const figures = [
    ["evaluated", figure(total)],
    second !== undefined && ["on the front", figure(view.on_front)],
    best && isNumber(best.metrics[first]) && [`best ${first}`, figure(best.metrics[first])],
    share && ["of the true hypervolume", `${(Math.floor(1e4 * share + 1e-6) / 100).toFixed(2)}%`],
    ...["pruned", "infeasible", "failed", "stale", "outside"].map((name) => counts[name] && [name, figure(counts[name])]),
    ["searched for", duration(view.elapsed)],
  ].filter((pair) => goal && pair);
  replace(find("#figures"), figures, () =>
    figures.map(([name, text]) => element("div", {}, element("dt", {}, name), element("dd", {}, text))),
  );
}

function stateText() {
  if (activity?.state === "running") return [activity.phase, activity.progress].filter(Boolean).join(": ");
  if (activity?.state === "stale") return `No sign of the search for ${duration(activity.seconds)}`;
  if (!view?.goal) return "Waiting for the run to start";
  if (view.reason) return `Stopped: ${view.reason}`;
  return isLive && !activity ? "Not finished" : "Stopped before its end";
}

function showActivity(alert) {
  Object.assign(find("#state"), { textContent: stateText(), className: activity?.state ?? "" });
  Object.assign(find("#alert"), { textContent: alert ?? "", hidden: !alert });
  const [workers, counts] = [activity?.workers ?? [], view?.by_worker ?? []];
  const rows = section("workers", workers.length || counts.length > 1)?.querySelector(".rows");
  if (workers.length) {
    const cells = (w) => [w.name ?? "", w.node ?? "", duration(w.seconds), w.doing ?? "idle"];
    table(rows, [["name"], ["node"], ["for", "number"], ["doing", "text"]], workers.map(cells));
  } else if (rows) {
    table(rows, [["worker"], ["evaluated", "number"]], counts.map((pair) => pair.map(figure)));
  }
}

function pick(point) {
  picked = point;
  draw();
  find("#picked").scrollIntoView({ block: "nearest" });
}

/** The picked point as the latest view has it: it may have left the front since. */
function current() {
  const all = [...view.points, ...view.original, ...view.finalists, ...view.true_front];
  const isSame = (point) =>
    point.label === picked.label && point.number === picked.number && !point.place === !picked.place;
  return (picked && all.find(isSame)) || bestPoint();
}

function commandBox(command) {
  const code = element("code", {}, command);
  const onclick = ({ target }) => {
    getSelection().selectAllChildren(code); // The clipboard API is withheld from plain HTTP.
    if (document.execCommand("copy")) target.textContent = "Copied";
  };
  return element("div", { className: "command" }, code, element("button", { onclick }, "Copy"));
}

function showPicked(point) {
  replace(find("#picked"), [point, !picked], () => {
    const note = (text) => element("p", { className: "note" }, text);
    if (!point) return [note("No result is within the limits and at its end. Click any point.")];
    const metrics = Object.entries(point.metrics).map(([name, value]) => `${name} ${figure(value)}`);
    const hints = [
      point.command && !view.has_config && "CONFIG is a Python file that sets this run's search.",
      point.kind === "stale" && "It was scored before an edit.",
      !point.command && view.has_network && "The run keeps no weights of this network to export.",
      !picked && "This is the best. Click any point for another.",
    ].filter(Boolean);
    return [
      element("p", {}, element("b", {}, `${heading(point)}: `), element("code", {}, point.label)),
      note(metrics.join(" · ")),
      ...(point.command ? [commandBox(point.command)] : []),
      ...(hints.length ? [note(hints.join(" "))] : []),
    ];
  });
}

function showRows(id, points) {
  const node = section(id, points.length);
  if (!node) return null;
  const has = (name) => points.some((point) => isNumber(point.metrics[name]));
  const tested = ["accuracy", "loss"].find((name) => has(`test_${name}`));
  const wanted = [tested, ...objectivesOf(view), ...limitsOf(view.goal).map((limit) => limit.name)];
  const kinds = (name) => [name, `test_${name}`, `measured_${name}`];
  const names = unique([...wanted, ...view.latencies].flatMap(kinds)).filter(has);
  const cells = (point) => [
    ...names.map((name) => figure(point.metrics[name])),
    (point.status ?? "ok") === "ok" ? point.label : `${point.label} (${point.status})`,
  ];
  const columns = [...names.map((name) => [name, "number"]), ["candidate", "text"]];
  table(node.querySelector(".rows"), columns, points.map(cells), (place) => pick(points[place]));
  return node;
}

function showMembers() {
  const alone = objectivesOf(view).length === 1;
  const [first] = objectivesOf(view);
  const sign = view.goal?.maximize.length ? -1 : 1;
  const points = view.points.filter((point) => point.kind === "front" || (alone && point.kind === "ok"));
  points.sort((a, b) => sign * (a.metrics[first] - b.metrics[first]));
  // Of a thinned cloud, the runners-up may be missing.
  const isWhole = view.points.length === view.scored;
  const shown = points.filter((p) => isWhole || p.kind === "front").slice(0, alone ? 20 : MOST_ROWS);
  const node = showRows("members", shown);
  if (!node) return;
  node.querySelector("h2").textContent = alone ? "The best" : "On the front";
  node.querySelector(".note").textContent =
    shown.length < view.on_front ? `${shown.length} of ${figure(view.on_front)}; front.csv has all.` : "";
}

function showAudit() {
  const { audit } = view;
  const node = section("audit", audit || view.can_audit || view.verdicts.length);
  if (!node) return;
  const line = (text, className = "") => element("p", { className }, text);
  replace(node.querySelector(".words"), [audit?.verdict, audit?.heading, audit?.next, audit?.ceiling, view.verdicts], () => {
    const verdicts = view.verdicts.map((text) => line(text));
    if (!audit && verdicts.length) return verdicts;
    if (!audit) return [line("No audit was made, so it is unknown whether these scores rank networks as real training does. raynas audit finds out.")];
    const steps = element("ul", {}, ...audit.next.map((text) => element("li", {}, text)));
    return [...verdicts, element("b", {}, audit.verdict), steps, line(`${audit.heading}. ${audit.ceiling}`, "note")];
  });
  table(node.querySelector(".rows"), (audit?.columns ?? []).map((title) => [title]), audit?.rows ?? []);
}

function showFailures() {
  const node = section("failures", view.failures.length);
  if (!node) return;
  const rows = node.querySelector(".rows");
  const open = new Set([...rows.children].filter((entry) => entry.open).map((entry) => entry.error));
  const entry = ({ error, count, labels }) => {
    const more = count > labels.length ? [`and ${figure(count - labels.length)} more`] : [];
    return element(
      "details",
      { error, open: open.has(error) },
      element("summary", {}, element("b", {}, `${figure(count)} ×`), error.split("\n")[0]),
      element("pre", {}, error),
      element("pre", {}, [...labels, ...more].join("\n")),
    );
  };
  replace(rows, view.failures, () => view.failures.map(entry));
  node.querySelector(".note").textContent = view.more_errors
    ? `${figure(view.more_errors)} more errors are in results.csv.`
    : "";
}

function draw() {
  if (!view) return;
  const point = current();
  showSummary();
  showPicked(point);
  showRows("finalists", view.finalists);
  showMembers();
  showRows("original", view.original);
  const notes = section("latency", view.latency_notes.length)?.querySelector(".rows");
  if (notes) replace(notes, view.latency_notes, () => view.latency_notes.map((text) => element("p", {}, text)));
  showAudit();
  showFailures();
  // These share a row, so each must have its place before any is drawn to its size.
  section("front", view.points.length);
  section("importance", view.importance.length);
  for (const each of [plotProgress, plotImportance, plotCurves, plotLineage, plotSchedule, plotAudit]) each(view);
  plotFront(view, point, pick);
}

async function follow(known) {
  let data = null;
  // Plotly covers the page during a drag, which a redraw would cut short.
  if (!view || !(document.hidden || find(".dragcover"))) {
    try {
      data = await (await fetch(`data?known=${known}`)).json();
    } catch {
      activity = null;
      showActivity("raynas watch does not answer. This is the last that it sent.");
    }
  }
  try {
    if (!data) return;
    [view, activity] = [data.view ?? view, data.activity];
    showActivity(data.error ?? activity?.waiting);
    if (data.view) draw();
  } finally {
    setTimeout(follow, data?.view ? REST_MS : POLL_MS, data?.version ?? known);
  }
}

document.addEventListener("change", ({ target }) => {
  target.chosen = target.type === "checkbox" ? target.checked : target.value;
  if (target.id.startsWith("front-")) find(`#log-${target.id.at(-1)}`).chosen = undefined;
  draw();
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);

// A plot's room changes with the window, and with the sections that appear beside it.
const sizes = new ResizeObserver((changes) => {
  for (const { target } of changes) {
    const [width, height] = [target.clientWidth, target.clientHeight];
    const isOff = target.layout && (target.layout.width !== width || target.layout.height !== height);
    if (isOff && width) Plotly.relayout(target, { width, height });
  }
});
document.querySelectorAll(".plot").forEach((area) => sizes.observe(area));

if (isLive) {
  follow("");
} else {
  showActivity();
  draw();
}
