import re

import pytest

from tests.docs.pages import CONTRIBUTOR_PAGES, PAGES, ROOT, USER_PAGES, get_page_name, read_prose


def list_links(page):
    """The file and the anchor of each link that stays inside the project."""
    for target in re.findall(r"\]\((?!https?://)([^)\s]+)\)", read_prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", read_prose(page))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_link_targets_exist(page):
    broken = [
        (file, anchor)
        for file, anchor in list_links(page)
        if not file.exists() or (anchor and anchor not in list_anchors(file))
    ]
    assert not broken


@pytest.mark.parametrize(
    ("index", "pages"), [("README.md", USER_PAGES), ("CONTRIBUTING.md", CONTRIBUTOR_PAGES)]
)
def test_index_links_to_every_page(index, pages):
    assert set(pages) <= {file for file, _ in list_links(ROOT / index)}


def test_every_example_is_run_by_a_page():
    manual = "\n".join(page.read_text() for page in PAGES)
    run = re.findall(r"(?m)^\$ python (examples/\S+)", manual)
    assert set(run) >= set(map(get_page_name, ROOT.glob("examples/*.py")))
