"""A systemd unit that keeps a server or a device running on this machine."""

import sys
from pathlib import Path

from fedsim.core.errors import InputError

_UNIT = """\
[Unit]
Description=fedsim {role}
Wants=network-online.target
After=network-online.target
StartLimitIntervalSec=0

[Service]
ExecStart={command}
User={user}
Restart=always
RestartSec=5
KillMode=mixed
SuccessExitStatus=143
NoNewPrivileges=yes
PrivateTmp=yes
ProtectSystem=full

[Install]
WantedBy=multi-user.target
"""


def unit_for(bundle: Path) -> str:
    """It runs this installation of fedsim, as the owner of the bundle."""
    roles = {"server": "serve", "device": "join"}
    role = next((role for role in roles if (bundle / f"{role}.toml").is_file()), None)
    if role is None:
        raise InputError(
            f"{bundle} has neither a server.toml nor a device.toml. Name a bundle that `fedsim "
            "deploy init` wrote."
        )
    words = [sys.executable, "-P", "-m", "fedsim", "deploy", roles[role], str(bundle.resolve())]
    return _UNIT.format(role=role, command=" ".join(map(_quoted, words)), user=bundle.stat().st_uid)


def _quoted(word: str) -> str:
    """As systemd.syntax(7) and systemd.service(5) read a command line."""
    escapes = {"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r", "%": "%%", "$": "$$"}
    return f'"{word.translate(str.maketrans(escapes))}"'
