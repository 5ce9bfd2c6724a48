"""docs/reference.md lists exactly the package's public names."""

import inspect
import re
from annotationlib import Format

import pytest

import sendoff
from sendoff.app.options import JobOptions, QueueOptions, TaskOptions
from tests.docs.pages import ROOT

REFERENCE = (ROOT / "docs/reference.md").read_text()
MODULES = REFERENCE.partition("# Other modules\n")[2].partition("\n#")[0]


def list_first_cells(heading):
    """The code in the first column of the tables under a heading."""
    section = REFERENCE.partition(f"# {heading}\n")[2].partition("\n#")[0]
    return re.findall(r"`(.+?)`", "".join(re.findall(r"(?m)^\| (.+?) \|", section)))


def list_documented_names(heading):
    return {code.partition("(")[0] for code in list_first_cells(heading)}


def list_public_names(value):
    return {name for name in dir(value) if not name.startswith("_")}


def test_reference_names_exactly_the_exports():
    named = re.findall(r"(?m)^(?:##|\|) `sendoff\.(\w+)`", REFERENCE.replace(MODULES, ""))
    assert sorted(named) == sorted(sendoff.__all__)


def test_reference_names_exactly_the_exports_of_the_other_modules():
    exported = {
        ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__"): (
            sorted(re.findall(r"\w+", match[1]))
        )
        for path in (ROOT / "src/sendoff").glob("*/**/*.py")
        if (match := re.search(r"__all__ = \[([^]]+)\]", path.read_text()))
    }
    rows = re.findall(r"(?m)^\| `(\S+)` \| (.+?) \|", MODULES)
    assert exported == {module: sorted(re.findall(r"`(\w+)`", names)) for module, names in rows}


@pytest.mark.parametrize(
    ("heading", "options"),
    [("Task options", TaskOptions), ("Queue options", QueueOptions), ("Job options", JobOptions)],
)
def test_reference_lists_exactly_the_options(heading, options):
    assert list_documented_names(heading) == options.__optional_keys__


@pytest.mark.parametrize("kind", ["App", "Handle", "JobRecord", "QueueStatus"])
def test_reference_lists_every_member(kind):
    assert list_public_names(getattr(sendoff, kind)) <= list_documented_names(f"`sendoff.{kind}`")


@pytest.mark.stores("memory")
def test_reference_lists_the_members_of_a_task_and_of_its_running_job(app):
    @app.task(keep=60)
    def list_members() -> set[str]:
        return list_public_names(sendoff.current())

    handle = list_members.enqueue()
    app.drain()
    assert list_documented_names("`sendoff.Task`") == list_public_names(list_members)
    assert list_documented_names("`sendoff.CurrentJob`") == handle.result()


def test_reference_gives_the_parameters_of_the_apps_methods():
    calls = [
        match for code in list_first_cells("`sendoff.App`") if (match := re.match(r"(\w+)\(", code))
    ]
    assert calls
    for call in calls:
        method = getattr(sendoff.App, call[1])
        parameters = list(inspect.signature(method, annotation_format=Format.STRING).parameters)[1:]
        assert re.findall(r"(?:\(|, )\**(\w+)", call.string) == parameters
