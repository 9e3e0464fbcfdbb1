"""The rate of a large float32 product in each BLAS here, in operations a second, as JSON."""

import json
import time

import numpy as np
import torch

SIZE = 2000


def rate(multiply):
    """The best of many tries, to outlast a neighbour's burst on a shared machine."""
    times = []
    for _ in range(40):
        started = time.perf_counter()
        multiply()
        times.append(time.perf_counter() - started)
    return 2 * SIZE**3 / min(times)


def main():
    array = np.random.default_rng(0).random((SIZE, SIZE), np.float32)
    tensor = torch.from_numpy(array)
    products = {"NumPy": lambda: array @ array, "PyTorch": lambda: tensor @ tensor}
    if torch.backends.mkldnn.is_available():
        blocked = tensor.to_mkldnn()
        products["oneDNN"] = lambda: torch._C._nn.mkldnn_linear(blocked, blocked)
    print(json.dumps({library: rate(multiply) for library, multiply in products.items()}))


if __name__ == "__main__":
    main()
