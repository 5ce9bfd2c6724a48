"""The manual's examples that need a broker, which tests/docs skips."""

import re

import pytest

from tests.docs.pages import ROOT, list_blocks
from tests.docs.test_pages import runner  # noqa: F401


# The monitoring page shows the status of the services in the message bus example.
@pytest.mark.parametrize(
    "pages", [["message-bus.md", "message-bus-monitoring.md"], ["wire-format.md"]], ids=min
)
def test_examples_print_what_the_page_shows(pages, bus, runner):  # noqa: F811
    examples = [block for page in pages for block in list_blocks(ROOT / "docs" / page)]
    assert any(block.skip_reason for block in examples)
    for block in examples:
        if block.skip_reason or block.language == "sh":
            code = re.sub(r"amqp://user:[^\s\"]+", bus.get_url(pages[0]), block.code)
            runner.run_block(block._replace(code=code))
