// The parallel-coordinates plot. It is drawn as lines, since Plotly's own kind needs WebGL and eval.
"use strict";

const MOST_LINES = 300;
const MOST_AXES = 16;
const MOST_TICKS = 10;
const BANDS = [["best tenth", 0.1, "front", 0.9], ["next fifth", 0.3, "outside", 0.5], ["others", 1, "ok", 0.22]];

/** Places a column's values between 0 and 1, and names some of those places. */
function parallelAxis(values) {
  const distinct = unique(values.filter((value) => value !== null));
  if (distinct.length > MOST_TICKS && distinct.every(isNumber)) {
    const [to, from] = isWide(distinct) ? [Math.log, Math.exp] : [Number, Number];
    const [low, high] = [to(Math.min(...distinct)), to(Math.max(...distinct))];
    const tick = (place) => [place, figure(Number(from(low + place * (high - low)).toPrecision(3)))];
    return { place: (value) => (to(value) - low) / (high - low), ticks: [0, 0.25, 0.5, 0.75, 1].map(tick) };
  }
  const order = distinct.map((_, at) => at).sort(byColumn(distinct, 1));
  const places = new Map(order.map((at, rank) => [distinct[at], distinct.length > 1 ? rank / (distinct.length - 1) : 0.5]));
  const ticks = [...places].filter((_, at) => at % Math.ceil(places.size / MOST_TICKS) === 0);
  return { place: (value) => places.get(value), ticks: ticks.map(([value, place]) => [place, figure(value)]) };
}

/** The rows that pass the table's filter, from the choices that matter most to the objectives. */
function plotParallel(view, picked, pick) {
  const objectives = objectivesOf(view);
  const isScored = (at) => objectives.every((name) => isNumber(rows.metrics.get(name)?.[at]));
  const node = section("parallel", view.scored > 1 && rows.choices.size);
  if (!node) return;
  const scored = listed.filter((at) => isScored(at) && STATUSES[rows.statuses[at]] !== "failed");
  scored.sort(bestFirst(view, find("#table").columns));
  const [half, every] = [MOST_LINES / 2, Math.ceil(scored.length / (MOST_LINES / 2))];
  const drawn = [...scored.keys()].filter((rank) => scored.length <= MOST_LINES || rank < half || rank % every === 0);
  const own = picked?.number && isScored(picked.number - 1) ? [picked.number - 1] : [];
  const room = Math.min(MOST_AXES, Math.max(Math.floor(node.clientWidth / 80) - objectives.length, 2));
  const kept = unique([...view.importance.map((choice) => choice.name), ...rows.choices.keys()]).slice(0, room);
  const columns = [...[...rows.choices].filter(([name]) => kept.includes(name)), ...objectives.map((name) => [name, rows.metrics.get(name)])];
  const axes = columns.map(([, values]) => parallelAxis([...drawn.map((rank) => scored[rank]), ...own].map((at) => values[at])));
  const line = (at) =>
    columns.flatMap(([name, values], x) => {
      if (values[at] === null) return []; // The row does not read that choice.
      return [[x, axes[x].place(values[at]), hoverText(`Row ${figure(at + 1)}`, `${name}: ${figure(values[at])}`), { row: at + 1 }]];
    });
  const traces = BANDS.map(([name, share, tint, opacity], band) => {
    const from = band ? BANDS[band - 1][1] : 0;
    const ranks = drawn.filter((rank) => rank >= from * scored.length && rank < share * scored.length);
    return lines(name, tint, 1, ranks.map((rank) => line(scored[rank])), { opacity });
  }).reverse();
  traces.push(lines("picked", "ink", 2.5, own.map(line)));
  const style = { showarrow: false, xanchor: "left", xshift: 2, font: { size: 10, color: colour("ink") }, bgcolor: colour("card"), opacity: 0.85 };
  const annotations = axes.flatMap(({ ticks }, x) => ticks.map(([y, text]) => ({ x, y, text: literal(clipped(text, 14)), ...style })));
  const ticktext = columns.map(([name]) => literal(clipped(name, 18)));
  const notes = [
    drawn.length < scored.length && `The best ${half} and a sample of ${figure(scored.length)} rows.`,
    kept.length < rows.choices.size && `The ${kept.length} choices that matter most, of ${rows.choices.size}.`,
    "It follows the table's filter.",
  ];
  node.querySelector(".note").textContent = notes.filter(Boolean).join(" ");
  const range = [-0.1, columns.length - 0.5];
  const xaxis = axis("", { tickvals: [...columns.keys()], ticktext, range, gridcolor: colour("faint"), fixedrange: true });
  const yaxis = { visible: false, range: [-0.05, 1.05], fixedrange: true };
  plot(node, traces, { xaxis, yaxis, annotations, showlegend: true }, pick);
}
