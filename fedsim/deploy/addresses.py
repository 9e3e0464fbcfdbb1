"""A server's address, as people type it."""

import re
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from fedsim.core.errors import InputError

DEFAULT_PORT = 8443


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, to_listen: bool = False) -> "Address":
        with suppress(ValueError):
            parts = urlsplit("//" + text.strip().removeprefix("https://").rstrip("/"))
            host = parts.hostname or ""
            plain = re.fullmatch(r"[a-z0-9][a-z0-9.:-]*|::[0-9a-f:]+", host) and not parts.path
            if plain and (to_listen or host != "0.0.0.0") and parts.port != 0:
                return cls(host, parts.port or DEFAULT_PORT)
        raise InputError(
            f"'{text}' is no address at which devices can reach a server. Give HOST or HOST:PORT, "
            f"such as 192.168.1.20 or server.local:{DEFAULT_PORT}."
        )

    @property
    def is_loopback(self) -> bool:
        return self.host in ("localhost", "::1") or bool(re.fullmatch(r"127(\.\d+){3}", self.host))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
