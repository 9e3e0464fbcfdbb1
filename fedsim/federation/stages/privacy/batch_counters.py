"""The batch counters of normalisation layers."""


def is_batch_counter(name: str) -> bool:
    return name.rpartition(".")[2] == "num_batches_tracked"
