"""For a run on devices: each one's participation and its latest metrics."""

from collections import Counter
from typing import Any


def summarise_devices(roster: dict[str, Any], rows: list[dict[str, Any]]) -> dict[str, Any]:
    """`roster` is that of the manifest. Rows of format 1 do not name their devices."""
    named = [row for row in rows if "participants" in row]
    rounds = Counter(name for row in named for name in row["participants"])
    last: dict[str, Any] = next((row for row in reversed(rows) if "device_metrics" in row), {})
    devices = {
        name: {"samples": size}
        | ({"rounds": rounds[name]} if len(named) == len(rows) else {})
        | last.get("device_metrics", {}).get(name, {})
        for name, size in zip(roster["names"], roster["sizes"], strict=True)
    }
    return {"devices": devices, "unevaluated": last.get("unevaluated", [])}
