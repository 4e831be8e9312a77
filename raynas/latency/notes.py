"""What `show` and the page say about a run's latencies, from its journal alone."""

from raynas.errors import figure
from raynas.goal import Goal, measured
from raynas.storage.history import History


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
        if original in times:
            ok = [row for row in history.rows() if row["status"] == "ok"]
            gains = [times[original] / row[name] for row in goal.front(ok) if row.get(name)]
            faster = ""
            if gains:
                span = " to ".join(dict.fromkeys([f"{min(gains):.1f}", f"{max(gains):.1f}"]))
                faster = f", and the front's files are {span} times as fast"
            lines.append(f"The original's {name} is {figure(times[original])}{faster}.")
    return lines
