"""Tell the code that comes with this package from a user's, of which less may be assumed."""

from typing import Any


def is_bundled(code: Any) -> bool:
    """`code` is a class or a function, or a dotted name such as a `_target_`. A user's subclass is not bundled."""
    return (code if isinstance(code, str) else str(code.__module__)).startswith("pipeline.")
