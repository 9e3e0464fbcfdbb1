"""`fedsim deploy`."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedsim.cli.common import (
    AcceptChanges,
    Overrides,
    TrustCode,
    parse_overrides,
    print_summary,
    print_table,
)
from fedsim.core.errors import InputError
from fedsim.core.systems import require_posix
from fedsim.deploy.addresses import Address
from fedsim.deploy.server_bundle import ServerBundle, Submission
from fedsim.deploy.tokens import DEFAULT_DAYS, issue

app = typer.Typer(
    help="Run a scenario on a server and real devices. Begin with `fedsim deploy init`.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Server = Annotated[Path, typer.Argument(metavar="SERVER", help="The server's bundle.")]
Run = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, under the server's runs/.")]
Name = Annotated[str, typer.Argument(help="The device's name.")]
Detach = Annotated[bool, typer.Option("--detach", help="Return at once.")]
DeviceFolder = Annotated[Path, typer.Argument(metavar="DEVICE", help="This device's bundle.")]
TokenDays = Annotated[
    float, typer.Option(metavar="DAYS", min=0, max=3650, help="How long a device has to enrol.")
]


@app.callback()
def _on_this_system(context: typer.Context) -> None:
    if context.invoked_subcommand != "summarise":
        require_posix("`fedsim deploy`")


@app.command()
def init(
    scenario: Annotated[str, typer.Argument(help="A TOML file or a bundled name.")],
    server: Annotated[
        str, typer.Option(metavar="HOST[:PORT]", help="Where devices will reach the server.")
    ],
    devices: Annotated[
        str | None,
        typer.Option(metavar="N|A,B,C", help="How many, or their names. Default: one a client."),
    ] = None,
    split: Annotated[
        bool, typer.Option("--split", help="Give each device its simulated share as its data.")
    ] = False,
    test_data: Annotated[
        bool | None,
        typer.Option(
            help="Give the server the test samples. If not, devices evaluate. Default: give them, "
            "unless they are cut from data that devices may train on."
        ),
    ] = None,
    spec: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH",
            help="Read no data. Take its specification from a run folder, from a TOML file, or "
            "from the sites' summaries: repeat the option for each.",
        ),
    ] = None,
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")] = Path("deployment"),
    token_days: TokenDays = DEFAULT_DAYS,
    trust_code: TrustCode = False,
) -> None:
    """Write a bundle for the server and one for each device."""
    address = Address.parse(server)
    from fedsim.deploy.bundles import Order, initialise

    _trust_if_asked(scenario, trust_code)
    changes = parse_overrides(overrides)
    order = Order(scenario, changes, address, devices, split, test_data, spec or [], token_days)
    names, is_split = initialise(order, out)
    bundle, first = shlex.quote(str(out / "server")), shlex.quote(str(out / "devices" / names[0]))
    data = (
        "which hold their shares of the data"
        if is_split
        else "and put each one's data in its data/"
    )
    print(f"Copy {bundle} to {address.host}. Copy the {len(names)} in devices/ to the devices,")
    print(f"{data}. Then, or with `docker compose up` once the images are built:\n")
    print(
        *(
            f"  fedsim deploy {step}"
            for step in (f"serve {bundle}", f"join {first}", f"submit {bundle}")
        ),
        sep="\n",
    )
    print(
        f"\nEach device must join within {token_days:g} days. Its owner's terms are in device.toml."
    )
    if (held_out := ServerBundle(out / "server").held_out).exists():
        print(f"The server's bundle holds samples of the data, in {held_out.name}.")


@app.command()
def summarise(
    scenario: Annotated[str, typer.Argument(help="A TOML file or a bundled name.")],
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option(metavar="FILE.json", help="A new file.")] = Path(
        "summary.json"
    ),
    min_rows: Annotated[
        int, typer.Option(metavar="N", min=1, help="Leave out what fewer samples have.")
    ] = 5,
    trust_code: TrustCode = False,
) -> None:
    """At a site: summarise its data, for its owner to read and hand to `init --spec`."""
    from fedsim.deploy.specifications import write_summary

    _trust_if_asked(scenario, trust_code)
    summary = write_summary(scenario, parse_overrides(overrides), out, min_rows)
    print(f"Wrote {out}, of {summary.samples:,} samples. Nothing was sent.")
    print(f"It has the classes, categories or words of at least {min_rows} samples, and counts,")
    print("means and variances without noise. Read it before you hand it over.")


@app.command()
def serve(
    server: Server,
    listen: Annotated[
        str | None,
        typer.Option(metavar="IP", help="Default: all interfaces, unless the address is loopback."),
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(
            metavar="IP:PORT", help="For Prometheus. Default: loopback, at the server's port + 1."
        ),
    ] = None,
) -> None:
    """Start the server, and execute the runs that are submitted or were interrupted."""
    bundle = ServerBundle.existing(server)
    from fedsim.deploy.server import serve

    serve(bundle, listen, None if metrics is None else Address.parse(metrics, to_listen=True))


@app.command()
def join(
    device: DeviceFolder,
    data: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Its data. Default: as in device.toml.")
    ] = None,
    server: Annotated[
        str | None, typer.Option(metavar="HOST[:PORT]", help="Default: as in device.toml.")
    ] = None,
) -> None:
    """Start a device: connect to the server, and train whenever it asks."""
    from fedsim.deploy.device import join

    join(device, data, server)


@app.command()
def approve(
    device: DeviceFolder,
    yes: Annotated[bool, typer.Option("--yes", help="Approve it without being asked.")] = False,
) -> None:
    """On a device: show what the app that it last refused would change, and approve that."""
    from fedsim.deploy import approval
    from fedsim.runtimes.superlink.device_bundle import DeviceBundle

    bundle = DeviceBundle(device)
    if (offered := approval.offered_app(bundle)) is None:
        print("No app is waiting for approval.")
        return
    print(*approval.changes(bundle, offered), sep="\n")
    if not yes:
        typer.confirm(f"\nLet the app {offered.digest} run on this device?", abort=True, err=True)
    approval.approve(bundle, offered)
    print(f"Approved {offered.digest}. The server's operator can now resume the run.")


@app.command()
def submit(
    server: Server,
    scenario: Annotated[str | None, typer.Argument(help="Default: the bundle's own.")] = None,
    overrides: Overrides = None,
    name: Annotated[str | None, typer.Option(help="The run's name. Default: run-N.")] = None,
    detach: Detach = False,
    start_with: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Begin once N devices are there; others join later."),
    ] = None,
    trust_code: TrustCode = False,
) -> None:
    """Queue a run on the server's devices, and follow it."""
    from fedsim.deploy.submission import submit

    bundle = ServerBundle.existing(server)
    _trust_if_asked(scenario, trust_code)
    submission = submit(bundle, scenario, parse_overrides(overrides), name, start_with)
    _follow(bundle, submission, detach, 0)


@app.command()
def stop(folder: Run) -> None:
    """Stop a run after its last finished round, ready to be resumed."""
    _find(folder)[1].queued.unlink(missing_ok=True)


@app.command()
def resume(
    folder: Run,
    rounds: Annotated[int | None, typer.Option(metavar="N", min=1, help="Train on to N.")] = None,
    detach: Detach = False,
    quorum: Annotated[int | None, typer.Option(metavar="N", min=1, help="A new quorum.")] = None,
    deadline: Annotated[
        float | None, typer.Option(metavar="SECONDS", min=0.1, help="A new deadline.")
    ] = None,
    trust_code: TrustCode = False,
    accept_changes: AcceptChanges = False,
) -> None:
    """Queue a stopped or failed run again, and follow it."""
    from fedsim.deploy.submission import requeue
    from fedsim.experiments.runs.trust import Consent

    bundle, submission = _find(folder)
    log_offset = submission.log.stat().st_size if submission.log.exists() else 0
    changes = {"quorum": quorum, "deadline": deadline}
    server = {key: value for key, value in changes.items() if value}
    requeue(submission, rounds, server, Consent(trust_code, accept_changes))
    _follow(bundle, submission, detach, log_offset)


@app.command()
def status(
    server: Server, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Show the devices, the runs, and whom a round awaits."""
    from fedsim.deploy.overview import Overview

    overview = Overview.of(ServerBundle.existing(server))
    if as_json:
        print(json.dumps(overview.to_json()))
        return
    print_table(overview.rows())
    if waiting := overview.waiting():
        print(f"\n{waiting}")


@app.command()
def add(
    server: Server,
    name: Name,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Its new bundle. Default: ./NAME.")
    ] = None,
    token_days: TokenDays = DEFAULT_DAYS,
) -> None:
    """Write a bundle for one more device. It joins the next run, or one with --start-with."""
    from fedsim.deploy.bundles import add_device

    add_device(ServerBundle.existing(server), name, out or Path(name), token_days)
    print(f"Copy {out or name} to the device, put its data in data/, and run `fedsim deploy join`.")


@app.command()
def token(server: Server, name: Name, token_days: TokenDays = DEFAULT_DAYS) -> None:
    """Print a new token.txt for a device whose token has expired, or that needs a new key."""
    bundle = ServerBundle.existing(server)
    bundle.require_device(name)
    print(issue(bundle, name, token_days))


@app.command()
def revoke(server: Server, name: Name) -> None:
    """Revoke a device's access at once. A run under way continues without it."""
    ServerBundle.existing(server).revoke(name)
    print(f"Revoked {name}.")


@app.command()
def rotate(
    server: Server,
    now: Annotated[
        bool, typer.Option("--now", help="Do not wait until every device has learnt of it.")
    ] = False,
) -> None:
    """Give the server a new certificate, from a new authority. A run under way continues."""
    from fedsim.deploy.rotation import expiry, rotate

    rotate(bundle := ServerBundle.existing(server), waits=not now)
    print(f"The server has a new certificate, which is valid until {expiry(bundle)}.")


@app.command()
def service(
    bundle: Annotated[Path, typer.Argument(help="The server's bundle, or a device's.")],
) -> None:
    """Print a systemd unit that keeps this bundle running on this machine."""
    from fedsim.deploy.service import unit_for

    print(unit_for(bundle), end="")


def _trust_if_asked(scenario: str | None, trust_code: bool) -> None:
    from fedsim.experiments.runs.request import trust_scenario

    if trust_code:
        trust_scenario(scenario)


def _find(folder: Path) -> tuple[ServerBundle, Submission]:
    if folder.resolve().parent.name != "runs":
        raise InputError(f"{folder} is no run of a server. Name its folder, as SERVER/runs/NAME.")
    bundle = ServerBundle.existing(folder.resolve().parent.parent)
    return bundle, bundle.submission(folder.resolve().name)


def _follow(bundle: ServerBundle, submission: Submission, detach: bool, log_offset: int) -> None:
    from fedsim.deploy.submission import follow

    if bundle.status() is None:
        print("The server is not running yet. The run is queued for it.", file=sys.stderr)
    if detach:
        print(f"queued  {submission.folder}")
        return
    try:
        print_summary(follow(bundle, submission, log_offset), submission.folder)
    except KeyboardInterrupt:
        folder = shlex.quote(str(submission.folder))
        print(f"The run goes on. To end it: fedsim deploy stop {folder}", file=sys.stderr)
        raise
