"""The connector's `kv_connector_extra_config`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any
from urllib.parse import urlsplit


@dataclass(frozen=True)
class Settings:
    socket: str
    url: str = ""
    worker: str = ""
    weights: str = ""
    prefill_tokens_per_second: float | None = None

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "Settings":
        """Raises ValueError for a setting that is missing, unknown or of the wrong kind."""
        known = [field.name for field in fields(cls)]
        for name, value in config.items():
            if name not in known:
                raise ValueError(f"Stoker: unknown setting {name!r}; the settings are {', '.join(known)}")
            if name == "prefill_tokens_per_second":
                if type(value) not in (int, float) or not 0 < value < float("inf"):
                    raise ValueError(f"Stoker: {name} must be a positive number, not {value!r}")
            elif not isinstance(value, str):
                raise ValueError(f"Stoker: {name} must be a string, not {value!r}")
        if not config.get("socket"):
            raise ValueError('Stoker: kv_connector_extra_config needs "socket", as given to `stoker store`')
        url = urlsplit(config.get("url", ""))
        if config.get("url") and (url.scheme not in ("http", "https") or not url.netloc):
            raise ValueError(f"Stoker: url must be like http://127.0.0.1:8000, not {config['url']!r}")
        return cls(**{"worker": url.netloc, **config})
