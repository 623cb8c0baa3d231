import sys

from pipeline.errors import UnavailableError


def require_macos() -> None:
    if sys.platform != "darwin":
        raise UnavailableError("Metal exists only on macOS. Use device=auto.")
