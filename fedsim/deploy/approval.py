"""`fedsim deploy approve`: what an offered app changes, for the device's owner to decide on."""

import difflib
from collections.abc import Iterator

from fedsim.runtimes.superlink.apps import App
from fedsim.runtimes.superlink.device_bundle import DeviceBundle
from fedsim.runtimes.superlink.portable import write_files


def offered_app(bundle: DeviceBundle) -> App | None:
    """None unless one is waiting for approval."""
    bundle.settings()  # refuses a folder that is no bundle
    app = App.read(bundle.offered)
    return app if app.files and not bundle.trusts(app) else None


def changes(bundle: DeviceBundle, offered: App) -> Iterator[str]:
    """Lines of a unified diff against the app that was trusted last."""
    folders = [bundle.state / "apps" / digest for digest in reversed(bundle.trusted())]
    known = (App.read(folder) for folder in (*folders, bundle.folder / "app"))
    trusted = next(filter(bundle.trusts, known), App({}))
    for name in sorted({*trusted.files, *offered.files}):
        before, after = (_lines(app.files.get(name, b"")) for app in (trusted, offered))
        yield from difflib.unified_diff(
            before, after, f"trusted/{name}", f"offered/{name}", lineterm=""
        )


def approve(bundle: DeviceBundle, app: App) -> None:
    write_files(bundle.state / "apps" / app.digest, app.files)  # to compare the next one with
    bundle.trust(app)


def _lines(content: bytes) -> list[str]:
    """What a terminal would hide or obey is spelt out, so the owner sees all that would run."""
    return [
        "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in text)
        for text in (line.decode(errors="backslashreplace") for line in content.splitlines())
    ]
