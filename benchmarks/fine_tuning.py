"""A round of lora-imdb beside a plain peft loop: `python benchmarks/fine_tuning.py IMDB_FOLDER`."""

import sys
from pathlib import Path

from timing import fedsim_run, header, row, timed

ROUNDS, folder = 4, str(Path(sys.argv[1]).resolve())
keys = {"data.path": folder, "rounds": ROUNDS, "server.evaluate_every": 0, "runtime.device": "cpu"}
loop = Path(__file__).parent / "rivals/peft_loop.py"

header("Contender", "Seconds a round", "Peak GB")
ours = fedsim_run("lora-imdb", keys)
row("fedsim", ours.seconds(without_last=True), ours.peak)
plain = timed([sys.executable, str(loop), folder, str(ROUNDS - 1)])
row("plain peft loop", plain.seconds(), plain.peak)
