"""Check a history that a run has kept."""

import argparse
import sys
from pathlib import Path

from chaos.checker.history import History
from chaos.checker.properties import check_history

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m chaos.checker", description=__doc__)
    parser.add_argument("directory", type=Path)
    print(report := check_history(History.read(parser.parse_args().directory)))
    sys.exit(0 if report.passed else 1)
