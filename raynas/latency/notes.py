"""What `show` and the page say about a run's latencies, from its journal alone."""

from raynas.errors import figure
from raynas.goal import Goal, measured
from raynas.journal import History, row_of


def notes(history: History) -> list[str]:
    goal, lines = history.goal or Goal(), []
    for metric, known in history.latencies.items():
        name, where = measured(metric), f"{known['setting']}, on {known['device']}"
        times = {arch: found[name] for arch, found in history.measured.items() if name in found}
        if times:
            lines.append(f"{metric} is predicted, and {name} is of the exported file: {where}.")
        elif known["local"]:
            lines.append(f"{metric} is predicted for {where}. The front has not been timed yet.")
        if not known["local"]:
            lines.append(
                f"{metric} is predicted by a table from another device ({where}), so the front "
                f"was not timed here. To check an exported file, run there: {known['check']}"
            )
        limit, original = goal.at_most.get(metric, float("inf")), known.get("original")
        if over := sum(ms > limit for arch, ms in times.items() if arch != original):
            lines.append(f"{over} left the front, measured over the limit of {figure(limit)}.")
        if original is not None:
            scored = (row_of(r, goal) for r in history.results if r.get("arch") == original)
            row = next((row for row in scored if row["status"] != "failed"), {})
            figures = {key: row.get(key) for key in goal.objectives}
            figures |= {metric: known.get("original_ms"), name: times.get(original)}
            if shown := [f"{k} {figure(x)}" for k, x in figures.items() if x is not None]:
                lines.append(f"The original has {', '.join(shown)}.")
    return lines
