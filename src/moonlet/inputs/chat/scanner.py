"""Finds given strings in text that arrives in pieces."""

from collections.abc import Collection


class Scanner:
    """Holds back text that may be the start of a string, so the cuts between pieces never matter."""

    def __init__(self) -> None:
        self._held = ""
        self._starts: dict[str, int] = {}  # in the held text, before which a string is ruled out for good

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def feed(self, text: str, wanted: Collection[str]) -> tuple[str, str | None, str]:
        """Returns the text that is safe to pass on, the string found after it if any, and the text after that."""
        text, starts = self._held + text, self._starts
        self.flush()
        if not wanted:
            return text, None, ""
        # The string that is complete first wins, which is the one that a slower stream would have found.
        found = [
            (at + len(string), at, string) for string in wanted if (at := text.find(string, starts.get(string))) >= 0
        ]
        if found:
            end, start, string = min(found)
            return text[:start], string, text[end:]
        starts = {string: _possible_start(text, string, starts.get(string, 0)) for string in wanted}
        safe = min(starts.values())
        if safe < len(text):
            self._held, self._starts = text[safe:], {string: start - safe for string, start in starts.items()}
        return text[:safe], None, ""

    def flush(self) -> str:
        held, self._held, self._starts = self._held, "", {}
        return held


def _possible_start(text: str, string: str, earliest: int) -> int:
    at = max(earliest, len(text) - len(string) + 1)
    while (at := text.find(string[0], at)) >= 0:
        if string.startswith(text[at:]):
            return at
        at += 1
    return len(text)
