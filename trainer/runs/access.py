"""Authentication rules for the dashboard, and the directories that it may read."""

import hmac
import ipaddress
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from trainer.data.dataset import DataConfig
from trainer.data.sources import demo, uploads
from trainer.utils import files, paths
from trainer.utils.errors import EvenhandError
from trainer.utils.text import format_names

TOKEN_VARIABLE = "EVENHAND_TOKEN"
# Set by the launcher when it has generated and printed the token.
PRINTED_VARIABLE = "EVENHAND_TOKEN_WAS_PRINTED"
ROOTS_VARIABLE = "EVENHAND_DATA_ROOTS"
MODELS_VARIABLE = "EVENHAND_MODELS"
MIN_TOKEN_LENGTH = 16
FORWARDED_REQUEST_MESSAGE = (
    "This request came through a proxy, and sign-in is off. To turn it on, set the environment "
    f"variable {TOKEN_VARIABLE} to a secret of {MIN_TOKEN_LENGTH} characters or more, and start "
    "`evenhand app` again."
)

# Matches Forwarded, X-Forwarded-For, X-Real-IP, CF-Connecting-IP, True-Client-IP and the like.
_PROXY_HEADER = re.compile(r"forwarded|^via$|(real|client|connecting)-?ip$|^x-original-")


@dataclass(frozen=True)
class AccessPolicy:
    address: str | None
    token: str
    data_roots: list[Path]

    @classmethod
    def from_environment(cls, address: str | None) -> AccessPolicy:
        return cls(address, os.environ.get(TOKEN_VARIABLE, ""), read_directory_list(ROOTS_VARIABLE))

    @property
    def needs_login(self) -> bool:
        return bool(self.token) or not is_loopback(self.address)

    @property
    def reads_anywhere(self) -> bool:
        return not self.needs_login and not self.data_roots

    @property
    def accepts_paths(self) -> bool:
        """Whether a user may enter the path of any data on this machine."""
        return self.reads_anywhere or bool(self.data_roots)

    def require_usable_token(self) -> None:
        if self.needs_login and len(self.token) < MIN_TOKEN_LENGTH:
            raise EvenhandError(
                f"Sharing the dashboard needs an access token of {MIN_TOKEN_LENGTH} characters or "
                f"more in {TOKEN_VARIABLE}. Set it, and start Evenhand again."
            )

    def accepts_token(self, token: str) -> bool:
        return bool(self.token) and hmac.compare_digest(token.encode(), self.token.encode())

    def rejects_request(self, headers: Mapping[str, str]) -> bool:
        """Whether a request with `headers` was forwarded to a server that has no sign-in.

        Such a server trusts its clients because they are local, which a proxy's clients are not.
        """
        return not self.needs_login and _is_forwarded(headers)

    def get_confinement_directory(self, source: str) -> Path | None:
        """Return the allowed root that contains `source`, or None if reads are unrestricted."""
        uploads.require_existing(Path(source))
        if self.reads_anywhere or source == demo.NAME:
            return None
        upload_directories = files.list_visible_directories(paths.get_uploads_directory())
        for root in (*upload_directories, *self.data_roots):
            if files.is_inside(Path(source), root):
                return root
        names = format_names(map(str, self.data_roots)) or "none"
        raise EvenhandError(f"Data is read only under the directories named at start: {names}.")

    def require_allowed(self, config: DataConfig) -> None:
        """Raise if the stored `config` may read more than this policy allows."""
        root = self.get_confinement_directory(str(config.data))
        if root is None or uploads.find_upload(root):  # Loading always confines an upload.
            return
        if not (config.confine_to and files.is_inside(config.confine_to, root)):
            raise EvenhandError("This run was made with wider access to files. Start a new one.")


def is_loopback(address: str | None) -> bool:
    try:
        return address == "localhost" or ipaddress.ip_address(address or "").is_loopback
    except ValueError:
        return False


def _is_forwarded(headers: Mapping[str, str]) -> bool:
    """Whether `headers` include a proxy's header, a remote `Host`, or a rewritten `Host`."""
    headers = {name.lower(): value.lower() for name, value in headers.items()}
    if any(map(_PROXY_HEADER.search, headers)):
        return True
    host = headers.get("host", "localhost")
    if not is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
        return True
    # nginx by default adds no header, but rewrites Host. A browser's Origin keeps the original.
    return headers.get("origin", host).rpartition("://")[2] != host


def read_directory_list(variable: str) -> list[Path]:
    """Return the paths in the environment `variable`, which is formatted like PATH."""
    return [Path(entry) for entry in os.environ.get(variable, "").split(os.pathsep) if entry]
