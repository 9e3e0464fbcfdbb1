"""nginx, which shows devices the routes that they need and nothing else.

The SuperLink's control routes have no authentication, and share its port with these.
"""

import os
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedsim.core.errors import InputError
from fedsim.deploy.addresses import Address
from fedsim.runtimes.superlink import keys
from fedsim.runtimes.superlink.children import Child

_ROUTES = (
    "activate-node",
    "confirm-message-received",
    "deactivate-node",
    "get-fab",
    "get-run",
    "pull-messages",
    "pull-object",
    "push-messages",
    "push-object",
    "send-node-heartbeat",
)
# Each route is matched whole and passed on under its own name, so no spelling reaches another.
_ROUTE = "location = /v1/fleet/{0} {{ proxy_pass https://superlink/v1/fleet/{0}; }}"
_CONFIGURATION = """\
daemon off;
pid nginx.pid;
events {{ worker_connections 4096; }}
http {{
    access_log off;
    server_tokens off;
    {temporary}
    upstream superlink {{ server 127.0.0.1:{upstream}; keepalive 32; keepalive_timeout 3s; }}
    server {{
        listen {listen} ssl;
        ssl_certificate {certificate};
        ssl_certificate_key {key};
        ssl_protocols TLSv1.2 TLSv1.3;
        client_max_body_size 16m;
        proxy_http_version 1.1;
        proxy_set_header Connection "";
        proxy_request_buffering off;
        proxy_buffering off;
        {routes}
        location / {{ return 404; }}
    }}
}}
"""


def find_nginx() -> str:
    if found := shutil.which("nginx", path=f"{os.environ.get('PATH', '')}:/usr/sbin"):
        return found
    raise InputError(
        "The server needs nginx, which keeps Flower's control routes off the network. Install it "
        "(on Debian: apt install nginx-light), or use the server's compose.yaml."
    )


def require_free(listen: Address) -> None:
    try:
        family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
        socket.create_server(listen, family=family).close()
    except OSError as error:
        raise InputError(
            f"Cannot listen on {listen}: {error.strerror}. Stop what does, or change `port` in "
            "server.toml and in the devices' device.toml."
        ) from error


@contextmanager
def proxy(listen: Address, upstream: int, certificates: Path, scratch: Path) -> Iterator[Child]:
    for name in (keys.CERTIFICATE, keys.SERVER_KEY):  # so that no user's path needs quoting
        (scratch / name).symlink_to((certificates / name).resolve())
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (scratch / "nginx.conf").write_text(
        _CONFIGURATION.format(
            temporary=" ".join(f"{kind}_temp_path {kind};" for kind in kinds),
            upstream=upstream,
            listen=listen,
            certificate=keys.CERTIFICATE,
            key=keys.SERVER_KEY,
            routes="\n        ".join(map(_ROUTE.format, _ROUTES)),
        )
    )
    command = [find_nginx(), "-p", scratch, "-c", scratch / "nginx.conf", "-e", "stderr"]
    with Child("nginx", command, scratch / "nginx.log") as nginx:
        while not (scratch / "nginx.pid").exists():
            nginx.require_alive()
            time.sleep(0.05)
        yield nginx
