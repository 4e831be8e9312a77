// The page's texts and tables, and keeping it up to date.
"use strict";

const POLL_MS = 400;
const REST_MS = 900; // After a drawing, since the search may need this machine.

let view = JSON.parse(find("#view").textContent);
const isLive = view === null;
let activity = null;
let several = {}; // With several runs: their `names` and `comparison`, and which `run` is shown.

function showSummary() {
  const { goal, counts, progress } = view;
  const name = movedTo(view)?.split("/").at(-1) ?? view.name;
  document.title = `${name} · raynas`;
  find("#name").textContent = name;
  const aims = ["maximize", "minimize"].filter((side) => goal?.[side].length);
  const limits = goal ? limitsOf(goal).map((limit) => limit.text) : [];
  find("#goal").textContent = [...aims.map((s) => `${s} ${goal[s].join(", ")}`), ...limits].join(" · ");

  const [first, second] = objectivesOf(view);
  const best = bestPoint(view);
  const share = second !== undefined && progress && view.true_front.length && progress.values.at(-1);
  const figures = [
    ["evaluated", figure(view.evaluated)],
    second !== undefined && ["on the front", figure(view.front.length)],
    best && isNumber(best.metrics[first]) && [`best ${first}`, figure(best.metrics[first])],
    share && ["of the true hypervolume", `${(Math.floor(1e4 * share + 1e-6) / 100).toFixed(2)}%`],
    ...["pruned", "infeasible", "failed", "stale", "outside", "unfinished"].map((name) => counts[name] && [name, figure(counts[name])]),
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
  if (view.lacks_finalists) return "Stopped before its finalists were trained";
  if (view.reason) return `Stopped: ${view.reason}`;
  return isLive && !activity ? "Not finished" : "Stopped before its end";
}

function showActivity(alert) {
  Object.assign(find("#state"), { textContent: stateText(), className: activity?.state ?? "" });
  Object.assign(find("#alert"), { textContent: alert ?? "", hidden: !alert });
  const [workers, counts] = [activity?.workers ?? [], view?.by_worker ?? []];
  const list = section("workers", workers.length || counts.length > 1)?.querySelector(".rows");
  if (workers.length) {
    const cells = (w) => [w.name ?? "", w.node ?? "", duration(w.seconds), w.doing ?? "idle"];
    table(list, [["name"], ["node"], ["for", "number"], ["doing", "text"]], workers.map(cells));
  } else if (list) {
    table(list, [["worker"], ["evaluated", "number"]], counts.map((pair) => pair.map(figure)));
  }
}

function showRows(id, points, picked) {
  const node = section(id, points.length);
  if (!node) return;
  const has = (name) => points.some((point) => isNumber(point.metrics[name]));
  const tested = ["accuracy", "loss"].find((name) => has(`test_${name}`));
  const wanted = [tested, ...objectivesOf(view), ...limitsOf(view.goal).map((limit) => limit.name)];
  const kinds = (name) => [name, `test_${name}`, `measured_${name}`];
  const names = unique([...wanted, ...view.latencies].flatMap(kinds)).filter(has);
  const cells = (point) => [
    point.place ? `F${point.place}` : figure(point.number),
    ...names.map((name) => figure(point.metrics[name])),
    (point.status ?? "ok") === "ok" ? point.label : `${point.label} (${point.status})`,
  ];
  const columns = [...["row", ...names].map((name) => [name, "number"]), ["candidate", "text"]];
  const place = points.findIndex((point) => picked && isSame(point, picked));
  table(node.querySelector(".rows"), columns, points.map(cells), (at) => pick(addressOf(points[at])), place);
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
  const list = node.querySelector(".rows");
  const open = new Set([...list.children].filter((entry) => entry.open).map((entry) => entry.error));
  const entry = ({ error, rows: numbers, finalist }, place) => {
    const onclick = () => {
      find("#filter").value = `failure=${place + 1}`;
      draw();
      find("#table").scrollIntoView({ block: "nearest" });
    };
    return element(
      "details",
      { error, open: open.has(error) },
      element("summary", {}, element("b", {}, `${figure(numbers.length || 1)} ×`), error.split("\n")[0]),
      element("pre", {}, error),
      element("pre", {}, numbers.length ? `Rows ${numbers.join(", ")}` : `finalist ${finalist}`),
      ...(numbers.length ? [element("button", { onclick }, "Show them in the table")] : []),
    );
  };
  replace(list, view.failures, () => view.failures.map(entry));
  node.querySelector(".note").textContent = view.more_errors
    ? `${figure(view.more_errors)} more errors are in results.csv.`
    : "";
}

function pick(address) {
  remember(address);
  drawPicked(true);
}

/** All that marks the picked row. With `reveal`, the table scrolls to it. */
function drawPicked(reveal) {
  const point = pickedPoint(view);
  if (reveal && point?.number) revealRow(point.number);
  drawRows(point?.number);
  showPicked(view, point);
  showRows("finalists", view.finalists, point);
  showRows("original", view.original, point);
  for (const each of [plotCurves, plotParallel, plotFront]) each(view, point, pick);
}

function draw() {
  if (!view) return;
  const isFirst = !find("#table").columns;
  showSummary();
  showRuns(several.comparison, several.names, several.run, openRun);
  listRows(view, draw, (row) => pick({ row }));
  if (isFirst) drawRows(); // It can be scrolled only once it has its height.
  const notes = section("latency", view.latency_notes.length)?.querySelector(".rows");
  if (notes) replace(notes, view.latency_notes, () => view.latency_notes.map((text) => element("p", {}, text)));
  showAudit();
  showFailures();
  // These share a row, so each must have its place before any is drawn to its size.
  section("front", view.points.length);
  section("importance", view.importance.length);
  for (const each of [plotProgress, plotImportance, plotLineage, plotSchedule, plotAudit]) each(view);
  drawPicked(isFirst);
}

function openRun(run) {
  location.replace(`#run=${run}`);
  location.reload();
}

async function follow(known) {
  let data = null;
  // Plotly covers the page during a drag, which a redraw would cut short.
  if (!view || !(document.hidden || find(".dragcover"))) {
    try {
      const query = new URLSearchParams({ known, rows: rows.version, run: remembered().run ?? 0 });
      data = await (await fetch(`data?${query}`)).json();
    } catch {
      activity = null;
      showActivity("raynas watch does not answer. This is the last that it sent.");
    }
  }
  try {
    if (!data) return;
    [view, activity] = [data.view ?? view, data.activity];
    showActivity(data.error ?? activity?.waiting);
    if (data.table) addRows(data.table);
    if (data.names) several = data;
    if (data.view) draw();
  } finally {
    setTimeout(follow, data?.view ? REST_MS : POLL_MS, data?.version ?? known);
  }
}

find("#filter").addEventListener("input", () => {
  clearTimeout(find("#filter").timer);
  find("#filter").timer = setTimeout(draw, 200);
});
find("#table .rows").addEventListener("scroll", () => drawRows(pickedPoint(view)?.number));
addEventListener("hashchange", () => view && drawPicked(true));
document.addEventListener("change", ({ target }) => {
  if (target.id === "filter") return;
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
  addRows(view.table);
  showActivity();
  draw();
}
