"""The size of the images that `make images` built, and of a device's largest packages."""

import subprocess
from collections import Counter
from pathlib import Path

from timing import header, row


def buildah(*arguments):
    return subprocess.check_output(["buildah", *arguments], text=True).strip()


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


header("Image", "Size, unpacked")
for image in ("fedsim-device", "fedsim-server"):
    sizes = buildah("images", "--format={{.Size}}", f"{image}:latest")  # a line for each tag
    row(image, sizes.splitlines()[0])
header("A device's package", "MB")
for package, size in package_bytes("fedsim-device").most_common(8):
    row(package, round(size / 1e6))
