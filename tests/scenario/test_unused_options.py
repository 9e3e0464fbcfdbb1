import pytest
from fedsim.strategies.fedavg import FedAvg

from fedsim.notices import collected_notices
from fedsim.scenario.draft import Draft
from fedsim.scenario.scenario import check_scenario


class Damped(FedAvg):
    damped: bool = False
    damping: float = 0.5

    def unused_options(self):
        return {} if self.damped else {"damping": "strategy.damped is false"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"damping": 0.9}, ["strategy.damping has no effect: strategy.damped is false."]),
        ({"damping": 0.5}, []),
        ({"damping": 0.9, "damped": True}, []),
    ],
)
def test_an_idle_option_is_mentioned_once_unless_it_has_its_default(options, expected):
    draft = Draft.read({})
    with collected_notices() as notices:
        for _ in range(2):
            check_scenario(draft, {"strategy": Damped(**options)})
    assert notices == expected
