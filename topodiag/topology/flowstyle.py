"""Write values as one-line YAML. PyYAML's emitter is slow on large fabrics and wraps lines."""

import re
from collections.abc import Mapping

# Text that no YAML reader takes for a number, a date, a Boolean or a null.
_PLAIN = re.compile(r"[A-Za-z_][A-Za-z0-9_./-]*|0|[1-9][0-9]{0,17}|[0-9][0-9.]*[GM]")
_RESERVED = frozenset(("null", "true", "false", "yes", "no", "on", "off", "y", "n"))


def flow(value: object) -> str:
    """Return text, a number, a list or a mapping as YAML. A mapping's None values are left out."""
    if isinstance(value, str):
        return value if _PLAIN.fullmatch(value) and value.lower() not in _RESERVED else _quoted(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {flow(v)}" for key, v in value.items() if v is not None) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow, value)) + "]"
    return str(value).lower()


def _quoted(text: str) -> str:
    text = text.replace("\\", "\\\\").replace('"', '\\"')
    if not text.isprintable():
        text = "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)
    return f'"{text}"'
