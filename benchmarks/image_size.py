"""The size of the images that `make images` built, and of a device's largest packages."""

import json
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from timing import header, row


def buildah(*arguments):
    return subprocess.check_output(["buildah", *arguments], text=True).strip()


def layer_gigabytes(image, *options):
    """The sum of its layers, as a registry would get them."""
    with tempfile.TemporaryDirectory() as folder:
        buildah("push", "--quiet", *options, image, f"dir:{folder}")
        layers = json.loads(Path(folder, "manifest.json").read_text())["layers"]
    return sum(layer["size"] for layer in layers) / 1e9


def package_bytes(image):
    container, sizes = buildah("from", "--pull-never", image), Counter()
    try:
        (packages,) = Path(buildah("mount", container)).glob("opt/fedsim/lib/*/site-packages")
        for file in packages.rglob("*"):
            package = file.relative_to(packages).parts[0].removesuffix(".libs")
            sizes[package] += file.stat().st_size if file.is_file() else 0
    finally:
        buildah("rm", container)
    return sizes


header("Image", "GB", "GB compressed")
for image in ("fedsim-device", "fedsim-server"):
    unpacked = layer_gigabytes(image, "--disable-compression")
    row(image, unpacked, layer_gigabytes(image, "--disable-compression=false"))
header("A device's package", "MB")
for package, size in package_bytes("fedsim-device").most_common(8):
    row(package, round(size / 1e6))
