"""Shows the progress bars of many ranks on one terminal, each on its own row below the finished lines."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

_UP = b"\x1b[A"
_MOVES = re.compile(rb"(\r*\n|\r|\x1b\[1?A|\x08+)")
MAX_LINE = 1 << 20


@dataclass
class _Row:
    text: bytes = b""
    redrawn: bool = False  # and so taken for a progress bar
    overwrite: bool = False


@dataclass
class Pane:
    """The rows that one stream may still change. A bar stays here for a moment after its line feed,
    because nested bars move the cursor back up to it."""

    rows: list[_Row] = field(default_factory=lambda: [_Row()])
    cursor: int = 0
    settled: int = 0  # rows that the cursor has stayed below since the last `settle`

    def feed(self, data: bytes) -> list[bytes]:
        """Take output, and return the lines that it finishes."""
        done = []
        for piece in filter(None, _MOVES.split(data)):
            row = self.rows[self.cursor]
            if piece == b"\r" or piece[0] == 8:
                row.redrawn = True
                if piece == b"\r":
                    row.overwrite = True
                else:
                    row.text = row.text[: -len(piece)]
            elif piece in (_UP, b"\x1b[1A"):
                self.cursor = max(0, self.cursor - 1)
                self.settled = min(self.settled, self.cursor)
            elif not piece.endswith(b"\n"):
                row.text = piece if row.overwrite else row.text + piece
                row.overwrite = False
                if len(row.text) > MAX_LINE:
                    done += self.feed(b"\n")
            else:
                self.cursor += 1
                if self.cursor == len(self.rows) or not self.rows[self.cursor].text.strip():
                    self.rows[self.cursor : self.cursor + 1] = [_Row()]
                self.rows[self.cursor].overwrite = True
                if not row.redrawn and (row.text or self.cursor == 1):
                    done += self.release(self.cursor)
        return done

    def release(self, count: int) -> list[bytes]:
        done, self.rows = self.rows[:count], self.rows[count:] or [_Row()]
        self.cursor, self.settled = max(0, self.cursor - count), 0
        return [row.text for row in done if row.text.strip() or not row.redrawn]

    def settle(self) -> list[bytes]:
        done = self.release(self.settled)
        self.settled = self.cursor
        return done

    def live(self) -> list[bytes]:
        return [row.text for row in self.rows if row.text.strip()]


class Screen:
    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write
        self._shown: list[bytes] = []

    def draw(self, finished: bytes, live: list[bytes]) -> None:
        """Print whole lines, and put `live` below them in place of the rows drawn last time."""
        if not finished and live == self._shown:
            return
        erase = b"\r" + _UP * (len(self._shown) - 1) + b"\x1b[J" if self._shown else b""
        # With wrapping off, a row takes one line whatever its width, so the next erase is exact.
        rows = b"\x1b[?7l" + b"\n".join(live) + b"\x1b[?7h" if live else b""
        self._shown = live
        self._write(erase + finished + rows)
