"""Runs the examples of the README and of every page under docs/.

Each page starts in an empty directory that has a link to examples/, and is followed from top to
bottom. What happens to a block depends on its opening fence, which must not be indented:

```python                   Runs, and must not raise. A page's blocks share one interpreter.
```sh                       Runs, and must succeed. A page's blocks share one bash, so `export`,
                            `&` and `kill $!` work. `sendoff` and `python` are on its PATH.
```console                  Each `$ command` runs in that bash, and must print the lines below it,
                            on either stream. It must fail if one of those starts with `sendoff: `.
```python title="shop.py"   Is saved under that name, whatever its language.
```text output              Is what the block before it printed (for Python, on standard output).
```text, ```json, ...       Is only shown.

In output, `...` stands for any text, and runs of spaces count as one. Every PostgreSQL URL on a
page is replaced with that of one temporary database.

A block that cannot run here has `<!-- not run: the reason -->` on the line above it. Its syntax
is still checked, and so are the targets that it gives to `make`.
"""

import re
import subprocess
from contextlib import closing

import pytest

from harness.programs import find_program
from tests.docs.pages import PAGES, ROOT, Block, get_page_name, list_blocks, read_prose
from tests.docs.runner import COMMAND, ExampleRunner

POSTGRES_URL = re.compile(r"(postgres(?:ql)?(?:\+\w+)?://)[^\s\"']+")
LANGUAGES = {"python", "sh", "js", "console", "text", "json", "jsonl", "sql", "ini", "toml"}


@pytest.fixture
def runner(tmp_path):
    directory = tmp_path / "project"
    directory.mkdir()
    (directory / "examples").symlink_to(ROOT / "examples")
    with closing(ExampleRunner(directory, tmp_path)) as runner:
        yield runner


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_examples_run_and_print_what_the_page_shows(page, runner, request):
    examples = [block for block in list_blocks(page) if not block.skip_reason]
    if any("curl " in block.code for block in examples):
        find_program("curl", install="`apt install curl`")
    if any(block.language == "js" for block in examples):
        find_program("npm", install="`apt install npm`")
    address = ""
    if any(POSTGRES_URL.search(block.code) for block in examples):
        address = request.getfixturevalue("postgres_url").partition("://")[2]
    for block in examples:
        code = POSTGRES_URL.sub(lambda url: url[1] + address, block.code)
        runner.run_block(block._replace(code=code))


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_every_block_has_valid_syntax(page):
    assert "```" not in read_prose(page), "a fence is indented or left open"
    for block in list_blocks(page):
        assert block.language in LANGUAGES, block.location
        if block.language == "python":
            compile(block.code, block.location, "exec")
        elif block.skip_reason and block.language in ("sh", "console"):
            script = "\n".join(command for command, _ in COMMAND.findall(block.code)) or block.code
            subprocess.run(["bash", "-n"], input=script, text=True, check=True)
            for target in re.findall(r"(?m)^make (\w+)", script):
                assert f"\n{target}:" in (ROOT / "Makefile").read_text(), block.location


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "1 / 0\n"),
        ("sh", "false\ntrue\n"),
        ("console", "$ echo one\ntwo\n"),
        ("console", "$ false\n"),
        ("console", "$ echo 'sendoff: no'\nsendoff: no\n"),
    ],
)
def test_wrong_example_is_caught(runner, language, code):
    with pytest.raises(AssertionError, match="page:1"):
        runner.run_block(Block("page:1", language, "", code, None))
