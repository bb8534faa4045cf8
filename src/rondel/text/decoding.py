"""Turns the bytes of a user's file, or of a script's output, into text."""

import webencodings


def decode(data: bytes) -> str:
    """UTF-8, or the UTF-16 that a byte order mark announces. Bytes that fit neither become U+FFFD."""
    text: str = webencodings.decode(data, "utf-8")[0]
    return text
