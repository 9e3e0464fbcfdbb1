"""What is needed to record an app that is built on `flwr.server.strategy` and `NumPyClient`."""

from flwr.app import ArrayRecord
from flwr.common import Parameters
from flwr.compat.common.recorddict_compat import parameters_to_arrayrecord
from flwr.server.strategy import Strategy as OlderStrategy

__all__ = ["OlderStrategy", "as_array_record"]


def as_array_record(value: object) -> ArrayRecord | None:
    """A model of either API, in a record that shares its bytes. Anything else gives None."""
    if isinstance(value, Parameters) and value.tensors:
        return parameters_to_arrayrecord(value, keep_input=True)
    return ArrayRecord(dict(value)) if isinstance(value, ArrayRecord) and value else None
