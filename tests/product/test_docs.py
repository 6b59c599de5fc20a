"""Every snippet in the docs runs, and every link leads somewhere."""

import re
import shlex
from pathlib import Path

import pytest

import attnspec
from attnspec.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: .+? -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)


def run_command(line, monkeypatch):
    """A line that is meant to find a difference says so in a comment: `# exits 1`."""
    monkeypatch.setattr("sys.argv", shlex.split(line, comments=True))
    with pytest.raises(SystemExit) as stopped:
        main()
        raise SystemExit
    assert (stopped.value.code or 0) == int((re.findall(r"# exits (\d)", line) or [0])[0]), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets(page, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "snippet"}
    for excuse, language, code in BLOCK.findall(page.read_text()):
        assert language in ("python", "attn", "sh", "text", "json", "lark"), (
            f"which language is this?\n{code}"
        )
        if excuse:
            continue
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        elif language == "attn":
            attnspec.parse(code)
        elif language == "sh":
            for line in re.findall(r"^attnspec .*", code.replace("\\\n", ""), re.MULTILINE):
                run_command(line, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_grammar_in_the_docs_is_the_parsers():
    grammar = (ROOT / "dsl/grammar.lark").read_text(encoding="utf-8")
    assert f"```lark\n{grammar}```" in (ROOT / "docs/language.md").read_text(encoding="utf-8")
