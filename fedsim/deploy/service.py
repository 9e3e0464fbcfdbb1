"""A systemd unit that keeps a server or a device running on this machine."""

import logging
import shlex
import sys
from pathlib import Path

from fedsim.core.errors import InputError, TurnedAwayError

logger = logging.getLogger(__name__)

_SERVICE_USER = "fedsim"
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
RestartPreventExitStatus={turned_away}
KillMode=mixed
SuccessExitStatus=143
NoNewPrivileges=yes
PrivateTmp=yes
ProtectSystem=full

[Install]
WantedBy=multi-user.target
"""


def unit_for(bundle: Path) -> str:
    """It runs this installation of fedsim, as the owner of the bundle, but never as root."""
    roles = {"server": "serve", "device": "join"}
    role = next((role for role in roles if (bundle / f"{role}.toml").is_file()), None)
    if role is None:
        raise InputError(
            f"{bundle} has neither a server.toml nor a device.toml. Name a bundle that `fedsim "
            "deploy init` wrote."
        )
    words = [sys.executable, "-P", "-m", "fedsim", "deploy", roles[role], str(bundle.resolve())]
    user = bundle.stat().st_uid or _SERVICE_USER
    if user == _SERVICE_USER:
        logger.warning(
            "The bundle is root's, so the unit runs as the user %s. Before you start it:\n"
            "  sudo useradd --system --create-home %s\n  sudo chown -R %s: %s",
            *(user, user, user, shlex.quote(str(bundle.resolve()))),
        )
    command, turned_away = " ".join(map(_quoted, words)), TurnedAwayError.exit_status
    return _UNIT.format(role=role, command=command, user=user, turned_away=turned_away)


def _quoted(word: str) -> str:
    """As systemd.syntax(7) and systemd.service(5) read a command line."""
    escapes = {"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r", "%": "%%", "$": "$$"}
    return f'"{word.translate(str.maketrans(escapes))}"'
