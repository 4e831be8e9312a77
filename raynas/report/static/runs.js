// Several runs side by side, from what runs.py made.
"use strict";

const RUN_TINTS = ["front", "finalist", "true", "unfinished", "failed", "pruned", "outside", "ok"];

/** `shown` is the place of the run that the rest of the page is about. */
function showRuns(comparison, names, shown, open) {
  const node = section("runs", comparison);
  const hasFronts = comparison?.objectives?.length > 1;
  const [progress, fronts] = [section("runs-progress", comparison?.runs), section("runs-fronts", hasFronts)];
  if (!node) return;
  const { objectives = [], fewest, runs = [], error } = comparison;
  const spell = (value) => (!isNumber(value) ? "" : hasFronts ? `${(100 * value).toFixed(2)}%` : figure(value));
  const measure = hasFronts ? "hypervolume" : `best ${objectives[0]}`;
  const hasFinalists = runs.some((run) => isNumber(run.finalist));
  const titles = error ? [] : ["evaluated", "searched for", measure, `after ${figure(fewest)}`, ...(hasFinalists ? ["best finalist"] : [])];
  const cells = (name) => {
    const run = runs.find((each) => each.name === name);
    const numbers = run ? [figure(run.evaluated), duration(run.seconds), spell(run.value), spell(run.early), figure(run.finalist ?? undefined)] : [];
    return [name, ...titles.map((_, at) => numbers[at] ?? ""), run?.label ?? ""];
  };
  const columns = [["run"], ...titles.map((title) => [title, "number"]), [error ? "" : "its best", "text"]];
  table(node.querySelector(".rows"), columns, names.map(cells), open, shown);
  node.querySelector(".note").textContent = `${error ? `${error}. ` : ""}Click a run to see it below.`;
  if (!progress) return;

  const trace = (run, points, more) => {
    const tint = RUN_TINTS[names.indexOf(run.name) % RUN_TINTS.length];
    return lines(literal(clipped(run.name, 40)), tint, 2, [points], more);
  };
  const curve = (run) => {
    const { evaluations = [], values = [] } = run.progress ?? {};
    return trace(run, evaluations.map((x, at) => [x, values[at], hoverText(run.name, `${spell(values[at])} after ${figure(x)}`)]), { shape: "hv" });
  };
  const curves = runs.map(curve);
  progress.querySelector("h2").textContent = hasFronts ? "Share of the joint front's hypervolume" : "Best so far";
  const yaxis = axis(measure, hasFronts ? { tickformat: ".1~%" } : scale(false, curves.flatMap(({ y }) => y)));
  plot(progress, curves, { showlegend: true, xaxis: axis("evaluations", { rangemode: "tozero" }), yaxis });
  if (!fronts) return;
  const mode = objectives.length > 2 ? "markers" : "lines+markers";
  const front = (run) => run.front.map(([y, x]) => [x, y, hoverText(run.name, `${figure(y)} at ${figure(x)}`)]);
  const traces = runs.map((run) => trace(run, front(run), { mode, shape: "vh" }));
  const [ys, xs] = ["y", "x"].map((side) => traces.flatMap((each) => each[side]));
  const axes = { yaxis: axis(objectives[0], scale(isWide(ys), ys)), xaxis: axis(objectives[1], scale(isWide(xs), xs)) };
  plot(fronts, traces, { showlegend: true, ...axes });
}
