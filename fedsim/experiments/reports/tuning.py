"""What a sweep tried in tuning, and where its grid may have been too narrow."""

from collections import defaultdict

from fedsim.core.directions import measure_of
from fedsim.core.errors import abridge
from fedsim.experiments.reports.study import Setting, Study
from fedsim.experiments.run_folder import is_number


def tuning_lines(study: Study) -> list[list[str]]:
    """Each candidate's result on the validation samples. Its test result is not shown."""
    lines = [["Setting", "Tried", "n", "Validation", ""]]
    for tried, best in zip(study.candidates, study.compared, strict=True):
        for one in tried if best.tuned else []:
            found = one.validation()
            result = f"{measure_of(found[0])} {found[1]:#.4g}" if found else "-"
            mark = "chosen" if one is best and found else ""
            count = f"{len(one.counted)}{one.shortfall(len(one.counted))}"
            lines.append([_name(study, best), study.describe(one.tuned), count, result, mark])
    return lines


def edge_warnings(study: Study) -> list[str]:
    """A sentence for each tuned value that is the least or the greatest of those tried.

    Zero is no such edge, since it turns an option off.
    """
    choosers = defaultdict(list)
    for tried, best in zip(study.candidates, study.compared, strict=True):
        for key, value in best.tuned.items() if best.counted else ():
            values = [one.tuned[key] for one in tried]
            if all(map(is_number, values)) and value and min(values) < max(values):
                side = {min(values): "smallest", max(values): "largest"}.get(value)
                choosers[key, value, side].append(_name(study, best))
    return [
        f"The tuned {key} = {value} is at the edge of its grid, as the {side} value tried, for "
        f"{abridge(f'[{name}]' if ',' in name else name for name in names)}. A value beyond it "
        "may be better, so widen the grid."
        for (key, value, side), names in choosers.items()
        if side
    ]


def _name(study: Study, setting: Setting) -> str:
    parts = [study.label(setting.variant), study.describe(setting.point)]
    return ", ".join(filter(None, parts)) or study.name
