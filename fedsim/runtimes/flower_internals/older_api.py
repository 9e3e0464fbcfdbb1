"""What is needed to record an app that is built on `server_fn` and `NumPyClient`."""

from flwr.app import ArrayRecord
from flwr.common import Parameters, parameters_to_ndarrays
from flwr.server import Server

__all__ = ["Server", "as_array_record"]


def as_array_record(parameters: Parameters | None) -> ArrayRecord | None:
    """None unless they are NumPy arrays."""
    is_numpy = parameters is not None and parameters.tensor_type == "numpy.ndarray"
    return ArrayRecord(parameters_to_ndarrays(parameters)) if parameters and is_numpy else None
