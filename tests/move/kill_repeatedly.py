"""Repeats a move in forked processes, each of which is killed in or after a random commit.

Usage: kill_repeatedly.py SOURCE_URL TARGET_URL SEED. Prints the number of kills.
"""

import itertools
import os
import random
import signal
import sys

from sendoff.app import store_move
from sendoff.stores.backends import parse_store_url
from sendoff.stores.move.postgres import PostgresEndpoint
from sendoff.stores.move.sqlite import SqliteEndpoint

store_move.MAX_BATCH_ROW_COUNT = 16
store_move.LEASE_DURATION = 0.01
urls = [parse_store_url(url) for url in sys.argv[1:3]]
generator = random.Random(sys.argv[3])


def kill_at_point(kill_index):
    """Each write transaction has two points: just before its commit, and just after."""
    indexes = itertools.count()

    def pass_point():
        if next(indexes) == kill_index:
            os.kill(os.getpid(), signal.SIGKILL)

    for endpoint in PostgresEndpoint, SqliteEndpoint:

        def run_transaction(self, function, *, writes, original=endpoint._run_transaction):
            if not writes:
                return original(self, function, writes=False)
            original(self, lambda: (function(), pass_point()), writes=True)
            return pass_point()

        endpoint._run_transaction = run_transaction


for kill_count in itertools.count():
    kill_index = generator.randrange(6)
    if not (process_id := os.fork()):
        kill_at_point(kill_index)
        store_move.move_store(*urls, lambda completed, total: None)
        sys.exit()
    if (exit_code := os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])) != -signal.SIGKILL:
        print(kill_count)
        sys.exit(exit_code)
