"""Test support for applications: inspect enqueued jobs, run them, and advance the clock."""

from sendoff.testing.records import Enqueued, Published
from sendoff.testing.sandbox import Sandbox

__all__ = ["Enqueued", "Published", "Sandbox"]
