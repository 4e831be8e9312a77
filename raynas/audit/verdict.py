"""What an audit's figures mean, and what to try next."""

from collections.abc import Mapping

from raynas.audit.agreement import Estimate

POOR, GOOD = 0.3, 0.6  # Kendall's tau.
NOISY = 0.7  # A ceiling under this hides how good the scores are.

Figures = Mapping[str, Mapping[str, Estimate]]


def verdict(figures: Figures, at_chance: bool) -> tuple[str, str]:
    """`good`, `unclear` or `bad`, and a sentence. The first predictor is the run's.

    Each claim must hold over the whole of its interval.
    """
    own = next(iter(figures.values()))
    overall, like, lead = own["overall"], own["like_cost"], figures["macs"]["lead"]
    if at_chance and overall.value < POOR and overall.low <= 0:
        return "bad", "The scores are at chance level, so their order means nothing."
    if overall.high < POOR:
        return "bad", "The scores show little or no sign of ranking networks as training does."
    if lead.high < 0:
        return "bad", "The scores rank networks worse than their MACs alone do."
    if overall.low <= 0:
        return "unclear", "These networks are too few to tell whether the scores follow training."
    if at_chance:
        return "unclear", "The scores are at chance level, though their order follows training."
    leads_at_like_cost = like.low > max(0, figures["macs"]["like_cost"].high)
    if not (lead.low > 0 or (lead.value > 0 and leads_at_like_cost)):
        return "unclear", "The scores follow training, but are not shown to tell more than MACs do."
    if overall.low >= GOOD:
        return "good", "The scores rank networks much as training does, and tell more than MACs."
    if overall.high < GOOD:
        return "unclear", "The scores tell more than MACs do, but get many pairs wrong."
    return "unclear", "The scores tell more than MACs do, but may get many pairs wrong."


def advice(
    grade: str, figures: Figures, ceiling: float | None, is_supernet: bool, trained: int
) -> list[str]:
    """`trained` is the number of networks that the audit trained."""
    if grade == "good":
        return ["Trust the front's order. Its finalists, under `finish`, give the real scores."]
    steps, (_, own), *others = [], *figures.items()
    if trained and ceiling is not None and ceiling < NOISY:
        steps.append("Training alone is too noisy to judge by: raise --epochs.")
    if trained and own["overall"].high - own["overall"].low > 0.3:
        steps.append(f"Narrow the intervals: --networks {2 * trained}, if the run has so many.")
    if is_supernet:
        steps.append("Train the super-net for more epochs, or by another Supernet(method=...).")
        steps.append("Let it cover less: Supernet(within_limits=True), or space.only(...).")
    for name, other in others:
        if name != "macs" and other["lead"].value < 0:
            ranks = "ranks" if other["lead"].high < 0 else "may rank"
            steps.append(f'{name} {ranks} these networks better: try Proxy(data, "{name}").')
    steps.append("Rely on real training: more `finalists`, or Train as the trial under ASHA.")
    return steps
