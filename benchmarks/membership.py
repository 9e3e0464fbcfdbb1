"""Membership tests on the updates of a trained model, against the strength of the defence.

python benchmarks/membership.py
"""

import tempfile

from fedsim.attacks import infer_membership
from reconstruction import trained
from timing import header, row

import fedsim

CASES = [("mlp", noise) for noise in (None, 0.001, 0.01, 0.1)] + [("lenet", None), ("lenet", 0.01)]


def main():
    header("Model", "Noise multiplier", "AUC", "Found at 1% false alarms", "Final model's AUC")
    for model, noise in CASES:
        keys = trained(model) | {"data.train_size": 600, "server.evaluate_every": 20}
        keys["record"] = {"rounds": [20], "most_clients": 10, "truth": True}
        if noise is not None:
            keys["privacy"] = {"noise_at": "client", "clip_norm": 0.2, "noise_multiplier": noise}
            keys["privacy"]["noise_seed"] = 0
        with tempfile.TemporaryDirectory() as out:
            fedsim.run({}, overrides=keys, out=out, quiet=True)
            result = infer_membership(out, quiet=True)
        figures = result["auc"], result["tpr_at_1_percent"], result["final_model"]["auc"]
        row(model, str(noise or "no defence"), *figures)


if __name__ == "__main__":
    main()
