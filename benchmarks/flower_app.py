"""The example Flower app with 100 clients: in Flower's simulator, in fedsim, and as a scenario."""

import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from timing import fedsim_run, header, row, timed

APP = Path(__file__).parents[1] / "examples/flower-app"
CLIENTS = 100

header("How it runs", "Seconds a round", "Seconds in all", "Test accuracy")
with tempfile.TemporaryDirectory() as home:
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray probes cloud services
    offline = {"HOME": home, "PYTHONPATH": str(APP), "FLWR_TELEMETRY_ENABLED": "0"}
    offline |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    script, began = Path(__file__).parent / "rivals/flower_app.py", time.perf_counter()
    run = timed([sys.executable, script, APP, CLIENTS], os.environ | offline)
    row("Flower's simulator", run.seconds(), time.perf_counter() - began, run.accuracy)
for name, source in (("fedsim run APP", APP), ("fedsim run fast.toml", APP / "fast.toml")):
    began = time.perf_counter()
    run = fedsim_run(source, {"partition.clients": CLIENTS})
    seconds = fmean(line["seconds"] for line in run.metrics[1:])
    row(name, seconds, time.perf_counter() - began, run.accuracy)
