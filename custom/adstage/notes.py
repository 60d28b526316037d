"""What a command tells its user."""

import os
import sys

from tqdm import tqdm


def say(text: str) -> None:
    """Print above any progress bar, once for all the processes of a job."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(text)
        sys.stdout.flush()


class Notes:
    """Things that a reader of the results must know. Each is printed, and kept for the report."""

    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet
        self.texts: list[str] = []

    def add(self, *texts: str) -> None:
        for text in texts:
            if text not in self.texts:
                self.texts.append(text)
                if not self.quiet:
                    say(text)
