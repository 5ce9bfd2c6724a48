"""A script that ends a server and removes its directory once the server's owner is gone.

An owner that is killed runs no cleanup of its own, so this has to be another process.
"""

import os
import shutil
import signal
import sys
import time
from pathlib import Path


def clean_up_after_exit(owner: int, process_file: Path, abort_signal: signal.Signals) -> None:
    while os.getppid() == owner:
        time.sleep(0.2)
    try:
        server = int(process_file.read_text())
        os.kill(server, abort_signal)
        for _ in range(100):
            time.sleep(0.05)
            os.kill(server, 0)
    except FileNotFoundError, ProcessLookupError:
        pass
    finally:
        shutil.rmtree(process_file.parent, ignore_errors=True)


if __name__ == "__main__":
    clean_up_after_exit(int(sys.argv[1]), Path(sys.argv[2]), signal.Signals[sys.argv[3]])
