"""Time and memory to load tables: `python benchmarks/tables.py [--rows N]`.

Each measurement has a process of its own. Memory is its peak above what the imports take. fedsim
reads the file, holds out a test set, and takes its statistics; pandas only calls `read_csv`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd


def megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1000


def measure(reader, path):
    if reader != "pandas":
        import torch

        from fedsim.data.dataset import load_dataset
        from fedsim.data.source import Wanted
        from fedsim.data.sources.table import CsvTable
        from fedsim.data.sources.text import TextTable

    Path("/proc/self/clear_refs").write_text("5")  # the peak starts from here
    before, start, cpu_start = megabytes("VmRSS"), time.perf_counter(), time.process_time()
    if reader == "pandas":
        pd.read_csv(path)
    elif reader == "text":
        load_dataset(TextTable(path=path, stop_words="none", length=8), Wanted())
    else:
        data = load_dataset(CsvTable(path=path), Wanted())
        if reader == "model inputs":
            data.spec.prepare(data.train, torch.float32)
    seconds = time.perf_counter() - start, time.process_time() - cpu_start
    print(json.dumps([*seconds, megabytes("VmHWM") - before]))


def report(name, reader, path, repeats=1):
    command = [sys.executable, __file__, "--measure", reader, str(path)]
    runs = [subprocess.run(command, capture_output=True, check=True) for _ in range(repeats)]
    seconds, cpu, memory = best = np.min([json.loads(run.stdout) for run in runs], axis=0)
    size = path.stat().st_size / 1e6
    print(f"| {name} | {size:.2f} | {reader} | {seconds:.2f} | {cpu:.2f} | {memory:.0f} |")
    return best


def numbers(path, rows, repeats):
    values = np.random.default_rng(0).standard_normal((rows, 20))
    header = ",".join(f"x{column}" for column in range(20))
    for digits in (6, 17):
        np.savetxt(path, values, f"%.{digits}g", ",", header=header, comments="")
        name = f"{rows:,} rows of 20 numbers, {digits} digits"
        ratios = report(name, "fedsim", path, repeats) / report(name, "pandas", path, repeats)
        print("| | | ratio | {:.1f} | {:.1f} | {:.1f} |".format(*ratios))


def line_breaks(path):
    for rows in (20_000, 200_000):
        cells = (f'"review {row % 97},\nin two lines",{"ab"[row % 2]}\n' for row in range(rows))
        path.write_text("text,label\n" + "".join(cells))
        report(f"{rows:,} rows with quoted line breaks", "text", path)


def categories(path):
    for count in (2000, 4000):
        rows = (f"{row % 9}.5,c{row % count},{'ab'[row % 2]}\n" for row in range(5 * count))
        path.write_text("x,code,label\n" + "".join(rows))
        for reader in ("fedsim", "model inputs"):
            report(f"{count:,} categories in {5 * count:,} rows", reader, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(*arguments.measure)
        sys.exit()
    print("| Table | File, MB | Reader | Seconds | CPU seconds | Memory, MB |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "table.csv")
        numbers(table, arguments.rows, arguments.repeats)
        line_breaks(table)
        categories(table)
