"""Every link to the manual leads to a file and a heading that exist."""

import functools
import re

import pytest

from halfstep.engine.config.keys import SETTINGS
from halfstep.engine.config.reference import PAGE
from tests.support.runs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCE = ("configs", "data", "engine", "models", "ops", "scripts", "tests")


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links_in(text):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in link]


@functools.cache
def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{slug}-{repeat}" if repeat else slug for slug in slugs for repeat in range(slugs.count(slug))}


def broken(links, page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    return [link for link in links if not resolves(link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_resolve(page):
    assert broken(links_in(prose(page)), page) == []


def test_the_links_in_the_settings_help_resolve():
    links = [link for setting in SETTINGS.values() for link in links_in(setting.help)]
    assert links
    assert broken(links, PAGE) == []


def test_the_pages_that_the_source_names_exist():
    files = [*ROOT.glob("*.py"), *(file for folder in SOURCE for file in (ROOT / folder).rglob("*"))]
    texts = [file.read_text() for file in files if file.suffix in (".py", ".yaml", ".sh", ".sbatch")]
    named = {link for text in texts for link in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", text)}
    assert named
    assert broken(named, ROOT / "README.md") == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link.partition("#")[0] for link in links_in(prose(ROOT / "README.md"))}
    assert [page for page in PAGES[1:] if page not in listed] == []


def test_a_missing_page_or_heading_is_noticed():
    links = ["#limits", "CHANGELOG.md#unreleased", "#gone", "CHANGELOG.md#limits", "gone.md"]
    assert broken(links, ROOT / "README.md") == links[2:]
