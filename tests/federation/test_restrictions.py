from fedsim.federation.stages.base import ClientHalf, Restrictions, restrictions_of
from fedsim.training.backends.private.mechanism import DPSGD


def test_a_stage_before_privacy_lifts_none_of_its_restrictions():
    outside, private = ClientHalf(), ClientHalf()
    outside.restrictions = Restrictions(answers_polls=False)
    private.restrictions = Restrictions(DPSGD(1, 2), isolates_clients=True, gives_scores=False)
    expected = Restrictions(DPSGD(1, 2), True, answers_polls=False, gives_scores=False)
    assert restrictions_of([outside, private]) == expected
