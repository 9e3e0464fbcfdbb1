import pickle

from fedsim.core.errors import RunError, without_advice


def test_advice_is_printed_but_kept_apart_from_the_cause():
    error = RunError("No room.\nThe disk is full.", advice="Resume it.")
    for copy in (error, pickle.loads(pickle.dumps(error))):  # as it comes back from a worker
        assert str(copy) == "No room.\nThe disk is full.\nResume it."
        assert without_advice(copy) == "No room.\nThe disk is full."
    assert str(RunError("No room.")) == "No room."
