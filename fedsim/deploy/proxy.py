"""nginx, which holds the devices' connections, and gives them TLS."""

import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedsim.core.errors import InputError
from fedsim.core.storage.text_files import read_bytes
from fedsim.deploy.addresses import Address
from fedsim.deploy.server_bundle import ServerBundle
from fedsim.runtimes.superlink import keys
from fedsim.runtimes.superlink.children import Child

_LEAST_VERSION = (1, 19, 5)  # for its option -e
_RELOAD_SECONDS = 1
_MOST_CONNECTIONS = 2**15
# A device at work has two connections. nginx passes each on, and in a rotation keeps the old too.
_FILES_FOR_A_DEVICE, _OTHER_FILES = 4, 256
_CONFIGURATION = """\
daemon off;
pid nginx.pid;
events {{ worker_connections {connections}; }}
http {{
    access_log off;
    server_tokens off;
    {temporary}
    upstream superlink {{
        server 127.0.0.1:{upstream};
        keepalive 4096;
        keepalive_requests 1000000;
    }}
    server {{
        listen {listen} ssl backlog=4096;
        ssl_certificate {certificate};
        ssl_certificate_key {key};
        ssl_protocols TLSv1.2 TLSv1.3;
        keepalive_requests 1000000;
        client_max_body_size 16m;
        proxy_http_version 1.1;
        proxy_set_header Connection "";
        proxy_request_buffering off;
        proxy_buffering off;
        location /v1/fleet/ {{ proxy_pass http://superlink; }}
        location /v1/fedsim/ {{ proxy_pass http://superlink; client_max_body_size 8k; }}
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
        "The server needs nginx 1.19.5 or later, which holds the devices' connections. "
        "Install it (on Debian: apt install nginx-light), or use the server's "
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


def raise_limit_of_open_files(devices: int) -> None:
    """To the most that the system allows. A process that is started afterwards inherits it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _MOST_CONNECTIONS if hard == resource.RLIM_INFINITY else min(hard, _MOST_CONNECTIONS)
    with suppress(ValueError):  # macOS allows less than it says
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft := max(soft, most), hard))
    if soft < (needed := _FILES_FOR_A_DEVICE * devices + _OTHER_FILES):
        raise InputError(
            f"{devices:,} devices need {needed:,} open files, and this process may have {soft:,}. "
            "Raise its hard limit, as with `ulimit -Hn` or systemd's LimitNOFILE."
        )


class Proxy:
    def __init__(self, listen: Address, upstream: int, bundle: ServerBundle, scratch: Path) -> None:
        self._bundle, self._scratch = bundle, scratch
        self._shown = self._certificates()
        # Links, so that no user's path needs quoting, and the key is never copied.
        for name in (keys.CERTIFICATE, keys.SERVER_KEY):
            (scratch / name).symlink_to(bundle.folder / name)
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        configuration = _CONFIGURATION.format(
            connections=min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _MOST_CONNECTIONS),
            temporary=" ".join(f"{kind}_temp_path {kind};" for kind in kinds),
            upstream=upstream,
            listen=listen,
            certificate=keys.CERTIFICATE,
            key=keys.SERVER_KEY,
        )
        (scratch / "nginx.conf").write_text(configuration)

    @property
    def authority(self) -> bytes:
        """That of the certificate which devices are shown."""
        return self._shown[keys.AUTHORITY]

    @contextmanager
    def running(self) -> Iterator[Child]:
        scratch = self._scratch
        command = [find_nginx(), "-p", scratch, "-c", scratch / "nginx.conf", "-e", "stderr"]
        with Child("nginx", command, scratch / "nginx.log") as self._nginx:
            while not (scratch / "nginx.pid").exists():
                self._nginx.require_alive()
                time.sleep(0.05)
            yield self._nginx

    def follow_certificates(self) -> None:
        """Take up new ones, once a rotation has put them all in place. Open requests go on."""
        found = self._certificates()
        if found != self._shown and not self._bundle.next_certificates.exists():
            self._nginx.send(signal.SIGHUP)
            self._shown = found
            time.sleep(_RELOAD_SECONDS)  # devices must not forget the old authority before that

    def _certificates(self) -> dict[str, bytes]:
        names = keys.CERTIFICATE, keys.AUTHORITY
        return {name: read_bytes(self._bundle.folder / name) for name in names}
