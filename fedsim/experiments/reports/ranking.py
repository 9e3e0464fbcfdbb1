"""Which result is the best among its rivals, and which the seeds cannot tell from it."""

from statistics import fmean

from fedsim.core.directions import measure_of, sign_of
from fedsim.experiments.reports.arrangement import Arrangement
from fedsim.experiments.reports.paired import CONFIDENCE, paired_difference
from fedsim.experiments.reports.study import Setting
from fedsim.experiments.reports.table import Bold, Tied


def marked(text: str, arrangement: Arrangement, setting: Setting, metric: str) -> str:
    """`text`, which shows the setting's result, as `Bold` or `Tied` where it is that."""
    direction, rivals = arrangement.study.direction(metric), arrangement.rivals(setting)
    if direction is None or len(rivals) < 2:
        return text
    contenders = _contenders(rivals, metric)
    if not any(contender is setting for contender in contenders):
        return text

    def score(contender: Setting) -> float:
        return sign_of(direction) * fmean(contender.values(metric))

    best = max(contenders, key=score)
    difference = paired_difference(setting.by_seed(metric), best.by_seed(metric))
    if difference is None or not difference.may_be_zero:
        return text
    return Bold(text) if score(setting) == score(best) else Tied(text)


def about_marks(arrangement: Arrangement, metrics: list[str], among: str) -> str:
    """Sentences for a caption."""
    study = arrangement.study
    if all(len(arrangement.rivals(setting)) < 2 for setting in study.compared):
        return ""
    unknown = [metric for metric in metrics if study.direction(metric) is None]
    text = ""
    if len(unknown) < len(metrics):
        text = f" Bold: the best {among}, on one seed."
        if any(len(setting.runs) > 1 for setting in study.compared):
            text = (
                f" Bold: the best {among}. Underlined: a paired t-test over the seeds cannot tell "
                f"it from the best at the {1 - CONFIDENCE:.0%} level."
            )
    return text + "".join(
        f" {study.metric_label(metric)} has no marks, since it is not known which way is "
        f"better: say so with --better {measure_of(metric)}=higher or =lower."
        for metric in unknown
    )


def _contenders(rivals: list[Setting], metric: str) -> list[Setting]:
    """A setting that lost seeds does not compete, since its mean is that of its luckier runs."""
    stable = [rival for rival in rivals if not rival.diverged and rival.values(metric)]
    most = max((len(rival.values(metric)) for rival in stable), default=0)
    return [rival for rival in stable if len(rival.values(metric)) == most]
