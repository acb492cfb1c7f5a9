"""Digests and seeds.

Stored runs hold these digests, so the text that is hashed is a format. It is spelled out here, and
takes nothing from a class's name, fields or `__repr__`.
"""

import hashlib
import numbers
from collections.abc import Mapping


class Spelled:
    """Text that is hashed as it stands, without quotes."""

    def __init__(self, text: str) -> None:
        self.text = text


def record(name: str, fields: Mapping[str, object]) -> Spelled:
    """A value with named fields, as `name(field=value, ...)`."""
    spelled = ", ".join(f"{field}={_literal(value)}" for field, value in fields.items())
    return Spelled(f"{name}({spelled})")


def digest(*parts: object) -> str:
    """A key for bytes, plain values and records. Any other object is refused."""
    state = hashlib.blake2b(digest_size=16)
    for part in parts:
        data = part if isinstance(part, bytes) else _literal(part).encode()
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()


def seed_from(*parts: object) -> int:
    # 60 bits, which every generator takes.
    return int(digest(*parts)[:15], 16)


def _literal(value: object) -> str:
    """The value as Python source. A named tuple is spelled as a plain one."""
    if isinstance(value, str):
        return str.__repr__(value)
    if value is None or isinstance(value, bool | int | bytes):
        return f"{value!r}"
    if isinstance(value, tuple):
        trailing_comma = "," if len(value) == 1 else ""
        return f"({', '.join(map(_literal, value))}{trailing_comma})"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, dict):
        entries = (f"{_literal(key)}: {_literal(entry)}" for key, entry in value.items())
        return f"{{{', '.join(entries)}}}"
    if isinstance(value, Spelled):
        return value.text
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, numbers.Real):
        return str(float(value))
    raise TypeError(f"a {type(value).__name__} has no stable spelling to hash")
