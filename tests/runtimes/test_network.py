"""A run stays on loopback by itself, with no variable or file in its environment to help."""

import ipaddress
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from support import COMMAND

pytestmark = pytest.mark.xdist_group("ray")

# Every Python process of the run imports this, Ray's own included.
AUDIT_HOOK = """
import ipaddress, os, sys

LOG = os.path.join(os.path.dirname(__file__), "audit.log")

def note(text):
    with open(LOG, "a") as log:
        log.write(text + "\\n")

def is_local(host):
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

def hook(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto", "socket.sendmsg"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host is not None and not is_local(host):
        note(f"stopped {event} {host!r} in {sys.argv[0]}")
        raise OSError(f"{event} beyond loopback")

sys.addaudithook(hook)
note("watching")
"""


@pytest.mark.parametrize(
    ("kind", "processes"), [("local", 1), pytest.param("ray", 4, marks=pytest.mark.slow)]
)
def test_a_run_neither_connects_nor_listens_beyond_loopback(kind, processes, tmp_path):
    if [name for _, name in socket.if_nameindex() if name != "lo"] and _has_a_route():
        pytest.skip("runs only in a network namespace that has nothing but loopback")
    if not shutil.which("strace"):
        pytest.skip("needs strace, to see the sockets that Ray opens outside Python")
    (hooks := tmp_path / "hooks").mkdir()
    (hooks / "sitecustomize.py").write_text(AUDIT_HOOK)
    (home := tmp_path / "home").mkdir()
    bare = {"PATH": os.environ["PATH"], "HOME": str(home), "PYTHONPATH": str(hooks)}
    bare["OMP_NUM_THREADS"] = "1"  # as in every test; it has no bearing on the network
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-o",
        "trace",
        "-e",
        "trace=connect,bind,sendto",
    ]
    command = [*trace, *COMMAND, "run", "--set=rounds=20", f"--set=runtime.kind={kind}"]
    finished = subprocess.run(command, env=bare, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, finished.stderr
    log = (hooks / "audit.log").read_text().splitlines()
    assert set(log) == {"watching"}
    assert len(log) >= processes
    found = re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', Path("trace").read_text())
    addresses = {ipaddress.ip_address(text.removeprefix("::ffff:")) for text in found}
    assert [address for address in addresses if not address.is_loopback] == []
    assert addresses or kind == "local"
    assert not (home / "ray_bootstrap_config.yaml").exists()


def _has_a_route():
    routes = Path("/proc/net/route")
    return not routes.exists() or len(routes.read_text().splitlines()) > 1
