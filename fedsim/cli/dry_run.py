"""`fedsim run --dry-run`."""

from pathlib import Path
from typing import Any

import numpy as np

from fedsim.cli.common import print_table
from fedsim.core.columns import aligned
from fedsim.core.errors import abridge
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.experiment import Experiment
from fedsim.experiments.runs.footprint import require_room_for_state
from fedsim.experiments.runs.lifecycle import mention_what_only_a_sweep_uses
from fedsim.experiments.runs.overview import overview
from fedsim.experiments.runs.population import label_counts
from fedsim.experiments.runs.request import Request, drafted
from fedsim.experiments.runs.trust import Consent
from fedsim.experiments.scenario.scenario import check_scenario
from fedsim.federation.node.backend_choice import backend_for
from fedsim.training.process import training_process

_SHOWN_CLIENTS, _SHOWN_CLASSES = 20, 12


def preview(
    source: str | None, overrides: dict[str, Any], out: Path | None, trust_code: bool
) -> None:
    request = Request(overrides, consent=Consent(trust_code))
    with training_process(), drafted(source, request) as draft:
        scenario = check_scenario(draft, {})
        mention_what_only_a_sweep_uses(scenario)
        folder = RunFolder.new(out, scenario.name)
        experiment = Experiment.prepare(scenario)
        setup = experiment.setup
        require_room_for_state(scenario, experiment.plan.federation, setup, folder.path)
        choice = backend_for(setup, scenario.runtime.device_here())
    lines = {"rounds": str(scenario.rounds), "training": f"{choice.name} ({choice.reason})"}
    if features := experiment.spec.features:
        lines |= {"features": abridge(features, 12), "target": abridge(experiment.spec.targets)}
    print(aligned((overview(experiment) | lines).items()), end="\n\n")
    sizes, classes = setup.data.sizes, experiment.spec.classes * experiment.spec.has_labels
    clients = np.arange(min(len(sizes), _SHOWN_CLIENTS))
    rows = [["client", "samples"], *([str(c), f"{sizes[c]:,}"] for c in clients)]
    if classes:
        rows[0] += ["classes", *classes[:_SHOWN_CLASSES]]
        for row, counts in zip(rows[1:], label_counts(experiment, clients), strict=True):
            row += [
                str(np.count_nonzero(counts)),
                *(str(n or ".") for n in counts[:_SHOWN_CLASSES]),
            ]
    print_table(rows)
    left_out = {"clients": len(sizes) - len(clients), "classes": len(classes) - _SHOWN_CLASSES}
    if more := [f"{count:,} more {what}" for what, count in left_out.items() if count > 0]:
        print(f"Not shown: {' and '.join(more)}.")
    print("\nThe scenario is valid. Nothing was trained, and no run folder was written.")
