"""What a reader of a study's results must be told, wherever they are shown."""

from fedsim.core.errors import abridge
from fedsim.experiments.reports.study import Study
from fedsim.experiments.reports.tuning import edge_warnings


def cautions(study: Study) -> list[str]:
    return [*_divergence(study), *_seeded_noise(study), *edge_warnings(study)]


def _seeded_noise(study: Study) -> list[str]:
    terms = [run.summary.get("privacy", {}) for run in study.runs]
    if not any(each.get("simulated") and each.get("noise_multiplier") for each in terms):
        return []
    return ["Models whose noise came from a seed are not private, whatever their epsilon."]


def _divergence(study: Study) -> list[str]:
    """Those tried in tuning count too, though no table shows them."""
    diverged = [run.folder.name for run in study.runs if run.status == "diverged"]
    if not diverged:
        return []
    if not study.is_sweep:
        return ["The run diverged. Its figures are of the model that it kept, and are no result."]
    return [
        f"{len(diverged)} of the {len(study.runs)} runs diverged, and no mean includes them: "
        f"{abridge(f'[{name}]' if ',' in name else name for name in diverged)}."
    ]
