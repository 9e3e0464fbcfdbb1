"""Objects that behave differently get different checksums, and a new session gets the old ones."""

import pytest

from fedsim.core.object_checksum import object_checksum

CELL = """
import collections, dataclasses, enum, functools, logging, re, threading
import numpy as np, torch, fedsim

SCALE = 2
log, lock = logging.getLogger("mine"), threading.Lock()

@dataclasses.dataclass(slots=True)
class Shape:
    widths: list

class Size(enum.Enum):
    SMALL, LARGE = "s", "l"

@functools.cache
def offset(): return 7

def helper(x):
    with lock:
        log.info("called")
        return torch.tanh(x) * SCALE + offset()

class Net(torch.nn.Linear):
    def forward(self, x): return helper(super().forward(x))

class Mine(fedsim.Strategy):
    rate: float = 0.5
    _decay: float = 0.9
    def train(self, cohort, z): return fedsim.Update({"delta": cohort.descend(z) - z})
    def aggregate(self, server, replies): return fedsim.Aggregate(server.model + 1)

torch.manual_seed(0)
net = Net(2, 2)
net.register_forward_hook(lambda module, inputs, outputs: outputs / 3)
first, second = [4], [5]
objects = (
    net, Mine(), Shape([12, 34]), Size.SMALL, [[6], [], [8]], (first, second, first),
    collections.deque("ab"), re.compile("x+"), {"p", "q"}, np.random.default_rng(11),
    torch.Generator().manual_seed(13), np.arange(6)[::2], torch.eye(3).to_sparse(),
    torch.nn.LazyLinear(3), "abc".startswith, np.float32(1.5),
)
"""


def checksum_of(text):
    exec(text, cell := {"__name__": "a notebook"})
    return object_checksum(cell["objects"])


def test_running_the_cell_again_gives_the_same_checksum():
    assert checksum_of(CELL) == checksum_of(f"# moved down\n{CELL}")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SCALE = 2", "SCALE = 3"),
        ("tanh", "relu"),
        ("return 7", "return 8"),
        ("seed(0)", "seed(1)"),
        ("= 0.5", "= 0.6"),
        ("= 0.9", "= 0.8"),
        ("+ 1", "- 1"),
        ("/ 3", "/ 4"),
        ("[12, 34]", "[3, 412]"),
        ("[12, 34]", "[123, 4]"),
        ("Size.SMALL,", "Size.LARGE,"),
        ("[[6], [], [8]]", "[[], [6], [8]]"),
        ("second, first)", "second, second)"),
        ('"ab")', '"ba")'),
        ("x+", "y+"),
        ('"q"', '"r"'),
        ("rng(11)", "rng(12)"),
        ("seed(13)", "seed(14)"),
        ("[::2]", "[1::2]"),
        ("eye(3)", "ones(3, 3)"),
        ('"abc"', '"abd"'),
        ("(1.5)", "(2.5)"),
    ],
)
def test_any_difference_gives_another_checksum(old, new):
    assert old in CELL
    assert checksum_of(CELL) != checksum_of(CELL.replace(old, new))
