// One function for each plot. Each takes the view that view.py made.
"use strict";

const KINDS = {
  ok: { name: "dominated", size: 6, opacity: 0.6 },
  pruned: { name: "pruned", size: 7, symbol: "triangle-down", opacity: 0.75 },
  infeasible: { name: "infeasible", size: 6, symbol: "x", opacity: 0.75 },
  stale: { name: "stale", size: 6, symbol: "circle-open", opacity: 0.9 },
  outside: { name: "outside the space", size: 6, symbol: "square-open", opacity: 0.9 },
  failed: { name: "failed" },
  unfinished: { name: "unfinished", size: 7, symbol: "diamond-open" },
  true: { name: "true front", size: 12, symbol: "circle-open" },
  front: { name: "front", size: 8 },
  finalist: { name: "finalists", size: 14, symbol: "star" },
};
const ROW = "row number";
const LOG_RATIO = 30; // An axis starts logarithmic if its values span more.
const MOST_BARS = 10;

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const objectivesOf = (view) => (view.goal ? [...view.goal.maximize, ...view.goal.minimize] : []);
const unique = (items) => [...new Set(items)];

function isWide(values) {
  const sorted = Float64Array.from(values.filter(isNumber)).sort();
  return sorted[0] > 0 && sorted.at(-1) > LOG_RATIO * sorted[0];
}

function axis(title, more = {}) {
  return {
    title: { text: literal(clipped(title, 60)), standoff: 8 },
    gridcolor: colour("rule"),
    zeroline: false,
    automargin: true,
    ticklabelstandoff: 4,
    exponentformat: "e",
    uirevision: `${title} ${more.type}`, // A zoom lasts through updates, until the axis changes.
    ...more,
  };
}

/** Ticks such as 20k suit counts, and 20μ would not suit a learning rate. */
function scale(isLog, values) {
  const exponentformat = values.some((value) => Math.abs(value) >= 1e4) ? "SI" : "e";
  const log = { type: "log", nticks: 5, minorloglabels: "complete" };
  return { exponentformat, ...(isLog ? log : { type: "linear" }) };
}

/** A click on a point calls `pick` with its `customdata`. */
function plot(node, traces, layout, pick) {
  const area = node.querySelector(".plot");
  const whole = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("faint") },
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    margin: { l: 10, r: 10, t: 10, b: 10 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hovermode: "closest",
    hoverlabel: { align: "left", bgcolor: colour("card"), font: { color: colour("ink") } },
    uirevision: "kept",
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // A swipe scrolls the page.
    width: area.clientWidth,
    height: area.clientHeight,
    ...layout,
  };
  const modeBarButtons = [["toImage", "zoom2d", "pan2d", "resetScale2d"]];
  const key = JSON.stringify([traces, whole]); // Most updates leave most plots as they are.
  if (area.key !== key) Plotly.react(area, traces, whole, { displaylogo: false, modeBarButtons });
  area.key = key;
  area.removeAllListeners("plotly_click");
  if (pick) area.on("plotly_click", ({ points }) => points[0].customdata && pick(points[0].customdata));
}

/** A dashed line across a plot, at a value of its x or y axis. */
function rule(side, value, text, tint) {
  const other = side === "x" ? "y" : "x";
  const font = { size: 11, color: colour(tint) };
  const place = { textposition: "start", textangle: 0, yanchor: "bottom" };
  return {
    type: "line",
    [`${side}0`]: value,
    [`${side}1`]: value,
    [`${other}ref`]: "paper",
    [`${other}0`]: 0,
    [`${other}1`]: 1,
    line: { color: colour(tint), width: 1, dash: "dash" },
    label: { text: literal(text), font, ...place, xanchor: side === "x" ? "right" : "left" },
  };
}

function limitsOf(goal) {
  const side = (limits, sign) =>
    Object.entries(limits).map(([name, bound]) => ({
      name,
      bound,
      text: `${name} ${sign} ${figure(bound)}`,
    }));
  return [...side(goal.at_most, "≤"), ...side(goal.at_least, "≥")];
}

function heading(point) {
  if (point.kind === "true") return "On the true front";
  if (point.kind === "finalist") return point.place ? `Finalist F${point.place}` : "A finalist in training";
  if (!point.number) return `Unfinished, at step ${point.step ?? point.steps.at(-1)}`;
  const status = { front: ", on the front", ok: "" }[point.kind] ?? `, ${KINDS[point.kind].name}`;
  return `Row ${figure(point.number)}${status}${point.step ? ` (step ${point.step})` : ""}`;
}

function plotFront(view, picked, pick) {
  const node = section("front", view.points.length);
  if (!node) return;
  const objectives = objectivesOf(view);
  const alone = objectives.length === 1;
  const measured = view.points.flatMap((point) => Object.keys(point.metrics));
  const names = unique([...objectives, ...measured, ...rows.choices.keys(), ROW]);
  const y = menu("#front-y", names, objectives[0]);
  const x = menu("#front-x", names, objectives[1] ?? ROW);
  const third = objectives.length > 2 && objectives.find((name) => name !== x && name !== y);
  const isPlane = objectives.length === 2 && x !== y && [x, y].every((n) => objectives.includes(n));
  const value = (point, name) => {
    if (name === ROW) return point.number;
    if (!rows.choices.has(name)) return point.metrics[name];
    const chosen = point.choices ? point.choices[name] : rows.choices.get(name)[point.number - 1];
    return chosen ?? undefined;
  };
  const points = [...view.points, ...view.true_front, ...view.finalists].filter(
    (point) => value(point, x) !== undefined && value(point, y) !== undefined,
  );
  const isText = new Map([x, y].map((name) => [name, !points.every((point) => isNumber(value(point, name)))]));
  const at = (point, name) => (isText.get(name) ? literal(figure(value(point, name))) : value(point, name));
  const told = unique([...objectives, x, y]).filter((name) => name !== ROW);
  const hover = (point) =>
    `<b>${heading(point)}</b><br>` +
    hoverText(point.label, ...told.map((name) => `${name}: ${figure(value(point, name))}`));

  const traces = Object.entries(KINDS).flatMap(([kind, { name, ...marker }]) => {
    const own = points.filter((point) => point.kind === kind);
    if (!own.length) return [];
    const trace = {
      uid: kind,
      name: (alone && { ok: "others", front: "best", true: "true best" }[kind]) || name,
      x: own.map((point) => at(point, x)),
      y: own.map((point) => at(point, y)),
      customdata: own.map(addressOf),
      hovertext: own.map(hover),
      hoverinfo: "text",
      mode: "markers",
      marker: { color: colour(kind), ...marker },
    };
    if (kind === "front" && isPlane) {
      // The steps bound what the front dominates. It comes best first on the first objective.
      const shape = y === objectives[0] ? "vh" : "hv";
      Object.assign(trace, { mode: "lines+markers", line: { shape, width: 1.5 } });
    } else if (kind === "front" && third) {
      Object.assign(trace.marker, {
        size: 9,
        color: own.map((point) => point.metrics[third]),
        colorscale: [[0, "#38bdf8"], [0.5, "#4338ca"], [1, "#e11d74"]],
        colorbar: { title: { text: literal(third), side: "right" }, thickness: 10, outlinewidth: 0 },
      });
    }
    return [trace];
  });
  if (picked && [x, y].every((name) => value(picked, name) !== undefined)) {
    const marker = { size: 19, symbol: "circle-open", color: colour("ink"), line: { width: 1.5 } };
    const place = { x: [at(picked, x)], y: [at(picked, y)] };
    traces.push({ uid: "picked", name: "picked", ...place, mode: "markers", marker, hoverinfo: "skip", showlegend: false });
  }

  const layout = { showlegend: true, shapes: [] };
  for (const [side, name] of Object.entries({ x, y })) {
    const box = find(`#log-${side}`);
    const values = points.map((point) => value(point, name));
    box.checked = box.chosen ?? (name !== ROW && isWide(values));
    box.disabled = isText.get(name);
    const categories = { type: "category", categoryorder: "category ascending" };
    layout[`${side}axis`] = axis(name, box.disabled ? categories : scale(box.checked, values));
    for (const limit of limitsOf(view.goal).filter((limit) => limit.name === name)) {
      layout.shapes.push(rule(side, limit.bound, limit.text, "failed"));
    }
  }
  if (alone && view.true_front.length && y === objectives[0]) {
    layout.shapes.push(rule("y", view.true_front[0].metrics[y], "true best", "true"));
  }
  node.querySelector("h2").textContent = alone ? "Candidates" : "The front";
  node.querySelector(".note").textContent =
    view.points.length < view.scored
      ? `${figure(view.points.length)} points stand for ${figure(view.scored)} candidates: ` +
        "of those that lie close together, one is drawn."
      : "";
  plot(node, traces, layout, pick);
}

function plotProgress(view) {
  const node = section("progress", view.progress);
  if (!node) return;
  const [first, second] = objectivesOf(view);
  const { seconds, evaluations, values } = view.progress;
  const isShare = second !== undefined && view.true_front.length > 0;
  const units = [["hours", 3600], ["minutes", 60], ["seconds", 1]];
  const [unit, size] = units.find(([, each]) => each === 1 || seconds.at(-1) > 3 * each);
  const byTime = find("#progress-x").value === "seconds";
  const spell = (value) => (isShare ? `${(100 * value).toFixed(2)}%` : figure(value));
  const trace = {
    x: byTime ? seconds.map((time) => time / size) : evaluations,
    y: values,
    hovertext: values.map((value, at) =>
      hoverText(spell(value), `after ${figure(evaluations[at])} in ${duration(seconds[at])}`),
    ),
    hoverinfo: "text",
    mode: "lines",
    line: { shape: "hv", color: colour("front"), width: 2 },
  };
  const title = second === undefined ? first : isShare ? "share of the true" : "hypervolume";
  const truth = isShare ? 1 : view.true_front[0]?.metrics[first];
  node.querySelector("h2").textContent = second === undefined ? "Best so far" : "Hypervolume";
  plot(node, [trace], {
    xaxis: axis(byTime ? unit : "evaluations", { rangemode: "tozero", exponentformat: "SI" }),
    yaxis: axis(title, isShare ? { tickformat: ".1~%" } : scale(false, values)),
    shapes: truth === undefined ? [] : [rule("y", truth, "", "true")],
  });
}

function plotImportance(view) {
  const node = section("importance", view.importance.length);
  if (!node) return;
  const shown = view.importance.slice(0, MOST_BARS);
  const places = shown.map((_, place) => place);
  const tints = ["front", "ok", "true", "finalist", "unfinished", "pruned"];
  const traces = objectivesOf(view).map((name, at) => ({
    type: "bar",
    orientation: "h",
    name: literal(clipped(name, 30)),
    y: places,
    x: shown.map((choice) => choice.shares[at]),
    hovertext: shown.map(({ name: choice, shares, best }) =>
      hoverText(choice, `${(100 * shares[at]).toFixed(1)}% of ${name}`, `best at ${best[at]}`),
    ),
    hoverinfo: "text",
    marker: { color: colour(tints[at % tints.length]) },
  }));
  const ticktext = shown.map((choice) => literal(clipped(choice.name, 24)));
  node.querySelector(".note").textContent =
    shown.length < view.importance.length ? `The first ${MOST_BARS} of ${view.importance.length}.` : "";
  plot(node, traces, {
    xaxis: axis("share of the variance", { tickformat: ".0%", rangemode: "nonnegative" }),
    yaxis: axis("", { tickvals: places, ticktext, autorange: "reversed", showgrid: false }),
    bargap: 0.25,
  });
}

/** Many lines as one trace, which draws far faster. A point is [x, y, hover text, address]. */
function lines(name, tint, width, all, more = {}) {
  const joined = all.flatMap((line) => [...line, [null, null, ""]]);
  const [x, y, hovertext, customdata] = [0, 1, 2, 3].map((part) => joined.map((point) => point[part]));
  const line = { color: colour(tint), width, shape: more.shape };
  return { name, x, y, hovertext, customdata, hoverinfo: "text", mode: "lines", ...more, line };
}

function plotCurves(view, picked, pick) {
  const names = unique(view.curves.flatMap((curve) => Object.keys(curve.metrics)));
  const node = section("curves", names.length);
  if (!node) return;
  const y = menu("#curves-y", names, objectivesOf(view).find((n) => names.includes(n)) ?? names[0]);
  const points = (curve) => {
    const title = hoverText(heading(curve), curve.label);
    const hover = (step, value) => `${title}<br>${literal(y)}: ${figure(value)} at step ${step}`;
    const all = curve.steps.map((step, at) => [step, curve.metrics[y][at]]);
    return all.filter(([, value]) => value !== null).map((point) => [...point, hover(...point), addressOf(curve)]);
  };
  const alone = objectivesOf(view).length === 1;
  const traces = Object.entries(KINDS).flatMap(([kind, { name }]) => {
    const own = view.curves.filter((c) => c.kind === kind && Object.hasOwn(c.metrics, y)).map(points);
    const width = kind === "front" || kind === "finalist" ? 2 : 1;
    const title = { ok: "finished", front: alone ? "best" : name }[kind] ?? name;
    const trace = lines(title, kind, width, own, { uid: kind, legendgroup: kind });
    // A trial of one step has no line, so each end gets a dot.
    const dots = { mode: "markers", marker: { size: 4, color: colour(kind) }, showlegend: false };
    const ends = lines(title, kind, 0, own.map((line) => line.slice(-1)), { ...dots, legendgroup: kind });
    return own.length ? [trace, ends] : [];
  });
  const own = view.curves.filter((curve) => picked && isSame(curve, picked) && Object.hasOwn(curve.metrics, y));
  if (own.length) traces.push(lines("picked", "ink", 2.5, own.map(points), { uid: "picked" }));
  const values = traces.flatMap((trace) => trace.y);
  const yaxis = axis(y, scale(isWide(values), values));
  plot(node, traces, { showlegend: true, xaxis: axis("step"), yaxis }, pick);
}

function plotLineage({ population }) {
  const node = section("lineage", population);
  if (!node) return;
  const { members, copies, best } = population;
  // A copy is drawn as a slant that ends at its step, so that those of one step stay apart.
  const slant = Math.min(0.6, ...copies.map((copy) => copy.step));
  const lanes = members.map(({ trial, step }) => [0, step].map((x) => [x, trial, `Member ${trial}`]));
  const copied = ({ step, from, to }) => {
    const text = `After step ${step}, member ${to} copied member ${from}`;
    return [[step - slant, from, text], [step, to, text]];
  };
  const arrow = { symbol: "arrow", angleref: "previous", size: copies.flatMap(() => [0, 9, 0]) };
  const traces = [
    lines("members", "ok", 1, lanes),
    lines("copies", "pruned", 1, copies.map(copied), { mode: "lines+markers", marker: arrow }),
  ];
  const leader = members.find((member) => member.trial === best);
  if (leader) {
    const path = leader.schedule.flatMap(({ step, trial }, at, all) =>
      at ? copied({ step, from: all[at - 1].trial, to: trial }) : [[0, trial, `Member ${trial}`]],
    );
    traces.push(lines("the best's weights", "front", 3, [[...path, [leader.step, best, `Member ${best}`]]]));
  }
  const dtick = Math.ceil(members.length / 12);
  plot(node, traces, { xaxis: axis("step"), yaxis: axis("member", { dtick, showgrid: false }) });
}

function plotSchedule({ population }) {
  const node = section("schedule", population?.choices.length);
  if (!node) return;
  const { members, choices, best } = population;
  const name = menu("#schedule-y", choices, choices[0]);
  const line = ({ schedule, step }) =>
    [...schedule, { ...schedule.at(-1), step }].map((change) => {
      const value = change.values[choices.indexOf(name)];
      const text = hoverText(`${name}: ${figure(value)}`, `member ${change.trial}, step ${change.step}`);
      return [change.step, typeof value === "string" ? literal(value) : value, text];
    });
  const of = (isBest) => members.filter((m) => m.step && (m.trial === best) === isBest).map(line);
  const traces = [
    lines("others", "ok", 1, of(false), { shape: "hv" }),
    lines("the best's weights", "front", 3, of(true), { shape: "hv" }),
  ];
  const values = traces.flatMap((trace) => trace.y);
  const isText = values.some((value) => typeof value === "string");
  const yaxis = axis(name, isText ? { type: "category" } : scale(isWide(values), values));
  plot(node, traces, { xaxis: axis("step"), yaxis });
}

function plotAudit({ audit }) {
  const node = section("audited", audit);
  if (!node) return;
  const { arch, truth, predictors } = audit.points;
  const name = menu("#audited-x", Object.keys(predictors), audit.score);
  const x = predictors[name];
  const marker = { color: colour("front"), size: x.length > 500 ? 4 : 8, opacity: 0.7 };
  const text = arch.map((label) => hoverText(label));
  plot(node, [{ x, y: truth, text, marker, mode: "markers", hoverinfo: "text" }], {
    xaxis: axis(name === audit.score ? `${name} in the search` : name, scale(isWide(x), x)),
    yaxis: axis(audit.truth),
  });
}
