"""`sendoff why`: explains the state of one job."""

import sys

from sendoff.cli.connection import open_existing_store
from sendoff.cli.options import AsJson, JobId, Url
from sendoff.cli.output import print_json
from sendoff.core.text import escape_control_characters
from sendoff.monitoring.explain import explain_job
from sendoff.monitoring.snapshot import StoreSnapshot


def show_explanation(id: JobId, /, *, url: Url = None, as_json: AsJson = False) -> None:
    """Explain a job's state, and what to do about it."""
    explanation = explain_job(StoreSnapshot(open_existing_store(url)), id)
    sentence = explanation.format_sentence(id)
    if as_json:
        print_json({"id": id, "reason": explanation.reason, "explanation": sentence})
    else:
        print(escape_control_characters(sentence))
    if explanation.reason == "unknown":
        sys.exit(1)
