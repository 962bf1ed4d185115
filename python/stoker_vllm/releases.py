"""Says which releases of vLLM the connector knows. Each changes its caches, so no other is trusted."""

import os
import re

OLDEST, NEWEST = (0, 32), (0, 36)


def require(version: str) -> None:
    """Raises RuntimeError unless the version is of a known release."""
    version = os.environ.get("STOKER_VLLM_RELEASE") or version  # A build from source may not know its own.
    found = re.match(r"(\d{1,9})\.(\d{1,9})", version)
    if not (found and OLDEST <= (int(found[1]), int(found[2])) <= NEWEST):
        raise RuntimeError(
            f"Stoker: this connector works with vLLM {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}, "
            f"not {version}; install one of those, or a newer stoker-vllm, "
            "or set STOKER_VLLM_RELEASE to the release that a build from source was made of"
        )
