"""Collects what a program prints, in bounded memory and with no file, however long it goes on."""

import os
import queue
import threading

KEPT_BYTES = 8 << 20  # of the start, and as much of the end
_READ_BYTES = 1 << 16


class Capture:
    """A pipe that is always being emptied. `stream` is the end to hand to a child."""

    def __init__(self) -> None:
        source, sink = os.pipe()
        self.stream = os.fdopen(sink, "wb", buffering=0)
        # The pipe need never end, as a daemon that the program started may hold it. So `take` sends a marker through.
        self._marker = os.urandom(16)
        self._texts: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=self._collect, args=(source,), daemon=True).start()

    def take(self) -> str:
        """What was printed since the last call. Of a very long text, the start and the end."""
        self.stream.write(self._marker)
        return self._texts.get()

    def close(self) -> None:
        self.stream.close()

    def _collect(self, source: int) -> None:
        kept, dropped = bytearray(), 0
        with open(source, "rb", buffering=0) as pipe:
            while chunk := pipe.read(_READ_BYTES):
                kept += chunk
                if (end := kept.find(self._marker, -len(chunk) - len(self._marker))) >= 0:
                    self._texts.put(_shortened(kept[:end], dropped))
                    kept, dropped = kept[end + len(self._marker) :], 0
                elif len(kept) > 3 * KEPT_BYTES:
                    dropped += len(kept) - 2 * KEPT_BYTES
                    del kept[KEPT_BYTES:-KEPT_BYTES]


def _shortened(kept: bytearray, dropped: int) -> str:
    if dropped := dropped + max(0, len(kept) - 2 * KEPT_BYTES):
        kept[KEPT_BYTES:-KEPT_BYTES] = b"\n[... %d bytes left out ...]\n" % dropped
    return kept.decode(errors="replace")
