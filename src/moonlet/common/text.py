"""Text from the files that people hand us."""

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # what editors save; among all, a short text is mistaken


def decoded(data: bytes) -> str | None:
    """None if the data are in no such encoding."""
    from charset_normalizer import from_bytes

    best = from_bytes(data, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False).best()
    return None if best is None else str(best)
