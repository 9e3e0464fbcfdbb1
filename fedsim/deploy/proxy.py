"""nginx, which shows devices the routes that they need and nothing else.

The SuperLink's control routes have no authentication, and share its port with these.
"""

import os
import re
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from fedsim.core.errors import InputError
from fedsim.core.storage.atomic import write_secret
from fedsim.core.storage.text_files import read_bytes
from fedsim.deploy.addresses import Address
from fedsim.deploy.authorities import ROUTE
from fedsim.deploy.server_bundle import ServerBundle
from fedsim.runtimes.superlink import keys
from fedsim.runtimes.superlink.children import Child

_LEAST_VERSION = (1, 19, 5)  # for its option -e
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
        location = {route} {{ return 200 "{authorities}"; }}
        location / {{ return 404; }}
    }}
}}
"""


def find_nginx() -> str:
    if found := shutil.which("nginx", path=f"{os.environ.get('PATH', '')}:/usr/sbin"):
        said = subprocess.run([found, "-v"], capture_output=True, text=True, check=False).stderr
        version = re.search(r"nginx/(\d+)\.(\d+)\.(\d+)", said)
        if version is None or tuple(map(int, version.groups())) >= _LEAST_VERSION:
            return found
    raise InputError(
        "The server needs nginx 1.19.5 or later, which keeps Flower's control routes off the "
        "network. Install it (on Debian: apt install nginx-light), or use the server's "
        "compose.yaml."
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


class Proxy:
    def __init__(self, listen: Address, upstream: int, bundle: ServerBundle, scratch: Path) -> None:
        self._listen, self._upstream, self._bundle, self._scratch = (
            listen,
            upstream,
            bundle,
            scratch,
        )
        self._files: dict[str, bytes] = {}
        self.announces_rotation_since: float | None = None

    @contextmanager
    def running(self) -> Iterator[Child]:
        scratch = self._scratch
        self._configure()
        command = [find_nginx(), "-p", scratch, "-c", scratch / "nginx.conf", "-e", "stderr"]
        with Child("nginx", command, scratch / "nginx.log") as self._nginx:
            while not (scratch / "nginx.pid").exists():
                self._nginx.require_alive()
                time.sleep(0.05)
            yield self._nginx

    def follow_certificates(self) -> None:
        """Take up new ones. Requests that are under way go on."""
        if self._configure():
            self._nginx.send(signal.SIGHUP)

    def _configure(self) -> bool:
        """Whether anything has changed."""
        present, following = self._bundle.folder, self._bundle.next_certificates
        is_rotating = following.exists()
        # Copies, so that no user's path needs quoting. They change only when a rotation ends.
        files = {
            name: (is_rotating and self._files.get(name)) or read_bytes(present / name)
            for name in (keys.CERTIFICATE, keys.SERVER_KEY, keys.AUTHORITY)
        }
        listed = files[keys.AUTHORITY] + (
            read_bytes(following / keys.AUTHORITY) if is_rotating else b""
        )
        certificates = x509.load_pem_x509_certificates(listed)
        authorities = b"".join(
            certificate.public_bytes(Encoding.PEM) for certificate in certificates
        )
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        files["nginx.conf"] = _CONFIGURATION.format(
            temporary=" ".join(f"{kind}_temp_path {kind};" for kind in kinds),
            upstream=self._upstream,
            listen=self._listen,
            certificate=keys.CERTIFICATE,
            key=keys.SERVER_KEY,
            routes="\n        ".join(map(_ROUTE.format, _ROUTES)),
            route=ROUTE,
            authorities=authorities.decode(),
        ).encode()
        if files == self._files:
            return False
        for name, content in files.items():
            write_secret(self._scratch / name, content)
        self._files, self.announces_rotation_since = files, time.time() if is_rotating else None
        return True
