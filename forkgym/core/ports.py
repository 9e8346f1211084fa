"""Keep strangers away from the ports that forkgym opens.

The loopback address is not enough, since every user of the machine can reach it, and so can any web
page in a browser there. A server therefore answers only below a secret path.
"""

import ipaddress
import os
import secrets
import sys
from urllib.parse import urlsplit

_PREFIX = "fgkey_"


def new_secret() -> str:
    """A secret for a server's path. Its prefix lets `secret_patterns` find it in a setting."""
    return f"{_PREFIX}{secrets.token_hex(16)}"


def has_secret_path(url: str) -> bool:
    """Whether an address is that of a server which forkgym has started."""
    return f"/{_PREFIX}" in url


def is_loopback(host: str) -> bool:
    """Whether a connection to this address or name stays on this machine. Nothing is looked up."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def skips_proxy(url: str) -> bool:
    """Whether a server is called directly, whatever `http_proxy` says.

    A proxy cannot reach this machine's loopback address, and it would log a secret path.
    """
    return has_secret_path(url) or is_loopback(urlsplit(url).hostname or "")


def is_below_secret(path: str, secret: str) -> bool:
    """Whether a request's path begins with `/SECRET`. The comparison takes constant time."""
    first_part = path.removeprefix("/").partition("/")[0]
    return secrets.compare_digest(first_part.encode("utf-8", "replace"), secret.encode())


def loopback_variables() -> dict[str, str]:
    """The variables that keep gloo and NCCL, which take no secret, off the machine's network."""
    if sys.platform != "linux":
        return {}
    return {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def keep_to_loopback() -> None:
    """Set those variables in this process, unless the user has chosen an interface."""
    for name, value in loopback_variables().items():
        os.environ.setdefault(name, value)
