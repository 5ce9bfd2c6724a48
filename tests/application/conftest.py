import asyncio
from contextlib import nullcontext

import pytest

from sendoff.testing import Sandbox


@pytest.fixture(params=["worker", "async worker", "sandbox", "async sandbox"])
def run_jobs(app, request):
    """A function that runs the due jobs, in each of the ways in which an App can."""
    with Sandbox(app) if "sandbox" in request.param else nullcontext():
        yield lambda: asyncio.run(app.adrain()) if "async" in request.param else app.drain()
