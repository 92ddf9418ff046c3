"""The text or the reasoning of a reply, between the parser and an output."""


class Field:
    """Text on its way out. White space waits, since a marker may yet claim it."""

    def __init__(self) -> None:
        self.ready: list[str] = []
        self.holds_space = self.drops_space = False
        self._space: list[str] = []

    def add(self, text: str) -> None:
        if self.drops_space:
            text = text.lstrip()
            self.drops_space = not text
        body = text.rstrip() if self.holds_space else text
        if body:
            self.release()
            self.ready.append(body)
        self._space.append(text[len(body) :])

    def release(self) -> None:
        self.ready += self._space
        self._space.clear()

    def trim(self) -> None:
        self._space.clear()

    def drain(self) -> str:
        text, self.ready = "".join(self.ready), []
        return text
