"""Packs reasoning into the opaque strings that clients send back with their history.

Anthropic's `signature` and OpenAI's `encrypted_content` let a client return reasoning that it does not show or keep.
The reasoning is the client's own, so it is encoded and not encrypted, and any replica can read it after any restart.
"""

import base64

_PREFIX = "moonlet.v1."


def pack_reasoning(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """A string that another vendor made cannot be read, and holds no reasoning for this model."""
    if not packed.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return ""
