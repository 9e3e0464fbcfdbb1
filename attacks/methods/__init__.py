"""The attacks, one to a file. Each chooses an update model, a distance and priors."""

from fedsim.experiments.scenario.sections import Family

from .auto import Auto
from .awa import AWA
from .dlg import DLG
from .inverting_gradients import InvertingGradients
from .sme import SME

METHODS = Family(
    "attack",
    "Attacks",
    "method",
    "auto",
    {"auto": Auto, "awa": AWA, "dlg": DLG, "inverting-gradients": InvertingGradients, "sme": SME},
)
