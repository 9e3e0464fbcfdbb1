import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedsim import InputError
from fedsim.data.dataset import Dataset
from fedsim.data.partitions import Counts, Dirichlet, Iid, Quantity, Shards
from fedsim.data.samples import ClientData, Samples
from fedsim.data.spec import DataSpec


def labelled(samples, classes=10):
    spec = DataSpec(kind="tensor", input_shape=(1,), classes=tuple(map(str, range(classes))))
    numbers = torch.arange(samples)
    return Dataset(spec, Samples(numbers[:, None], numbers % classes), {}, None)


def label_counts(partition, data):
    owners, clients = partition.split(data, 0)
    counts = np.zeros((clients, len(data.spec.classes)))
    np.add.at(counts, (owners, data.train.targets.numpy()), 1)
    return counts


@given(
    clients=st.integers(1, 30),
    least=st.integers(1, 4),
    spare=st.integers(0, 100),
    alpha=st.sampled_from([1e-6, 0.01, 1, 100]),
    seed=st.integers(0, 9),
)
def test_every_sample_has_one_owner_and_every_client_its_minimum(
    clients, least, spare, alpha, seed
):
    data = labelled(clients * least + spare)
    skew = {"clients": clients, "alpha": alpha, "min_samples": least}
    shards = Shards(clients=clients, shards_per_client=least)
    for partition in (Iid(clients=clients), shards, Dirichlet(**skew), Quantity(**skew)):
        owners, count = partition.split(data, seed)
        sizes = np.bincount(owners, minlength=clients)
        assert (count, len(sizes), sizes.sum()) == (clients, clients, len(data.train))
        assert sizes.min() >= least
        assert np.array_equal(owners, partition.split(data, seed)[0])


def test_an_extreme_dirichlet_ends_at_once_or_is_refused():
    counts = label_counts(Dirichlet(clients=100, alpha=0.01, min_samples=5), labelled(1000))
    assert (counts.sum(), counts.sum(axis=1).min()) == (1000, 5)
    assert (counts.max(axis=1) / counts.sum(axis=1)).mean() > 0.9
    with pytest.raises(InputError, match=r"need 1,100 training samples.*min_samples to 10"):
        Dirichlet(clients=100, alpha=0.01, min_samples=11).split(labelled(1000), 0)


def test_dirichlet_shares_have_the_distributions_variance():
    counts = label_counts(Dirichlet(clients=10, alpha=0.5), labelled(200_000, classes=400))
    assert (counts / 500).var() == pytest.approx(0.1 * 0.9 / (10 * 0.5 + 1), rel=0.1)


def test_shards_give_each_client_few_classes():
    counts = label_counts(Shards(clients=50), labelled(1000))
    assert (counts > 0).sum(axis=1).max() == 2
    assert set(counts.sum(axis=1)) == {20}


@given(st.lists(st.integers(0, 5), min_size=1, max_size=40), st.sets(st.integers(0, 5), min_size=1))
def test_a_share_holds_its_clients_samples_and_no_others(owners, clients):
    whole = ClientData.from_owners(labelled(len(owners)).train, np.array(owners), 6)
    share = whole.share(np.array(sorted(clients)))
    assert len(share.samples) == sum(owner in clients for owner in owners)
    for client, start, size in zip(share.clients, *share.locate(share.clients), strict=True):
        held = share.samples.inputs[share.indices[start : start + size], 0].tolist()
        assert held == [sample for sample, owner in enumerate(owners) if owner == client]


def test_under_a_cap_a_full_client_gets_none_of_the_later_classes():
    data = labelled(2000)
    labels = data.train.labels.numpy()
    owners, _ = Dirichlet(clients=5, alpha=0.2, capped=True).split(data, 0)
    counts = np.array([np.bincount(owners[labels == label], minlength=5) for label in range(10)])
    was_full = counts.cumsum(axis=0) - counts >= 2000 / 5
    assert was_full.any()
    assert not counts[was_full].any()


def test_a_table_of_counts_is_met_exactly_and_leaves_the_rest_to_nobody():
    data, table = labelled(30, classes=3), [[4, 0, 10], [1, 7, 0]]
    owners, clients = Counts(counts=table).split(data, 0)
    labels = data.train.targets.numpy()
    assert [np.bincount(labels[owners == c], minlength=3).tolist() for c in range(clients)] == table
    assert (owners == -1).sum() == 8


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([], "each of the 3 classes"),
        ([[1, 2, 3], [1, 2]], "each of the 3 classes"),
        ([[0, 0, 0]], "each of the 3 classes"),
        ([[1, 6, 0], [1, 5, 0]], "11 samples of class '1', and there are 10"),
    ],
)
def test_counts_that_the_data_cannot_meet_are_refused(table, message):
    with pytest.raises(InputError, match=message):
        Counts(counts=table).split(labelled(30, classes=3), 0)
