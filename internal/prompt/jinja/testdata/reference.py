"""Renders each template with each set of variables in transformers' Jinja environment.

Reads {"templates": [...], "variables": [...]} and writes one list for each
template, with null where rendering fails.
"""

import json
import sys
from typing import Any

from transformers.utils.chat_template_utils import _compile_jinja_template


def render(source: str, variables: dict[str, Any]) -> str | None:
    try:
        return str(_compile_jinja_template(source).render(**variables))
    except Exception:
        return None


job = json.load(sys.stdin)
json.dump(
    [[render(source, variables) for variables in job["variables"]] for source in job["templates"]], sys.stdout
)
