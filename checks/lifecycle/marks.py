"""What has happened at the far side of an action, kept as files so that any process can say it or look."""

import time
from pathlib import Path


class Marks:
    """`started`, `halted` and `hold`, which keeps the far side from confirming a halt."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def add(self, name):
        with open(self.folder / name, "ab", buffering=0) as file:
            file.write(b".")

    def count(self, name):
        try:
            return (self.folder / name).stat().st_size
        except FileNotFoundError:
            return 0

    def remove(self, name):
        (self.folder / name).unlink(missing_ok=True)

    def halt(self):
        """Notes the halt, and returns once it may be confirmed."""
        self.add("halted")
        while self.count("hold"):
            time.sleep(0.01)
