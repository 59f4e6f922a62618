"""What the parts of a served application are called."""

import hashlib
import re
from urllib.parse import unquote

API_KEY_VARIABLE = "EXSERVE_API_KEY"
DEFAULT_APP_NAME = "exserve"
INGRESS_NAME = "Ingress"

# Serve puts a deployment's name into the names of its log files.
_MAX_LEN = 120
_UNSAFE = re.compile(rf"[^A-Za-z0-9._@/-]|\AI(?={INGRESS_NAME[1:]}\Z)")


def deployment_name(served_name: str) -> str:
    """The name of a model's deployment: `org/model@main` gives `org+model@main`.

    ASCII letters, digits and `._-@` stay, `/` becomes `+`, and any other byte becomes `~` and
    two hex digits, as does the first letter of `Ingress`. A result that is too long keeps its
    end, behind a hash of the whole.
    """
    name = _UNSAFE.sub(_escape, served_name).replace("/", "+")
    if len(name) <= _MAX_LEN:
        return name
    prefix = hashlib.sha256(name.encode()).hexdigest()[:16] + "~~"
    return prefix + name[len(prefix) - _MAX_LEN :]


def served_name(deployment_name: str) -> str:
    """The inverse of `deployment_name`, for names that it did not shorten."""
    return unquote(deployment_name.replace("+", "/").replace("~", "%"))


def _escape(match: re.Match[str]) -> str:
    return "".join(f"~{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))
