"""Sweep folders with made-up metrics, whose reports can be worked out by hand."""

import json
from pathlib import Path

import tomli_w


def write_sweep(cells, **settings):
    """Each cell is (variant, tuned, seed, status, rows), and then perhaps its point of the grid."""
    entries = []
    for number, (variant, tuned, seed, status, rows, *point) in enumerate(cells):
        folder = Path("sweep", f"run-{number}")
        folder.mkdir(parents=True)
        rows = [{"round": n, "test_loss": 1.0} | row for n, row in enumerate(rows, start=1)]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "run.json").write_text(json.dumps({"format": 1, "name": "s", "data": {}}))
        (folder / "summary.json").write_text(json.dumps({"status": status}))
        names = {part: {"name": "x"} for part in ("model", "data", "strategy")}
        (folder / "scenario.toml").write_text(tomli_w.dumps({"seed": seed} | names))
        entry = {"variant": variant, "point": dict(*point), "tuned": tuned, "seed": seed}
        entries.append(entry | {"folder": folder.name})
    index = {"format": 1, "name": "<b>", "settings": settings, "cells": entries}
    Path("sweep/sweep.json").write_text(json.dumps(index))
    return Path("sweep")


def accuracies(*values, **more):
    return [{"test_accuracy": value, **more} for value in values]
