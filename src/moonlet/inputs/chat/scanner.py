"""Finds given strings in text that arrives in pieces."""

from collections.abc import Collection


class Scanner:
    """Holds back text that may be the start of a string, so the cuts between pieces never matter."""

    def __init__(self) -> None:
        self.held = ""
        self._earliest: dict[str, int] = {}  # for each string, the first place in `held` where it can still start

    def feed(self, text: str, wanted: Collection[str]) -> tuple[str, str | None, str]:
        """Returns the text that is safe to pass on, the string found after it if any, and the text after that."""
        earliest = self._earliest
        text = self.flush() + text
        if not wanted:
            return text, None, ""

        matches = []
        for string in wanted:
            start = text.find(string, earliest.get(string, 0))
            if start >= 0:
                matches.append((start + len(string), start, string))
        if matches:
            # The string that is complete first wins, since a slower stream would have found that one.
            end, start, string = min(matches)
            return text[:start], string, text[end:]

        starts = {string: _possible_start(text, string, earliest.get(string, 0)) for string in wanted}
        safe = min(starts.values())
        if safe < len(text):
            self.held = text[safe:]
            self._earliest = {string: start - safe for string, start in starts.items()}
        return text[:safe], None, ""

    def flush(self) -> str:
        held = self.held
        self.held = ""
        self._earliest = {}
        return held


def _possible_start(text: str, string: str, earliest: int) -> int:
    """The first place from which the rest of the text is a prefix of `string`."""
    start = text.find(string[0], max(earliest, len(text) - len(string) + 1))
    while start >= 0:
        if string.startswith(text[start:]):
            return start
        start = text.find(string[0], start + 1)
    return len(text)
