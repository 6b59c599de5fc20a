"""Every snippet in the docs runs and prints what the docs show, and every link leads somewhere."""

import doctest
import io
import re
import shlex
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

import attnspec
import attnspec.hf
from attnspec.cli import main
from tools import gallery

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
GUIDES = sorted(DOCS.glob("guides/*.md"))
BLOCK = re.compile(r"^(?:<!-- ((?:not run|file): .+?) -->\n)?```(\S*)\n((?s:.*?))^```$", re.MULTILINE)
LANGUAGES = "python", "attn", "sh", "text", "json", "lark", "{toctree}", "{eval-rst}"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def run_command(line):
    """A line that is meant to find a difference says so in a comment: `# exits 1`."""
    words = shlex.split(line, comments=True)
    if words[-2:-1] == [">"]:
        with open(words[-1], "w", encoding="utf-8") as file, redirect_stdout(file):
            return run_command(shlex.join(words[:-2]))
    with mock.patch("sys.argv", words), pytest.raises(SystemExit) as stopped:
        main()
        raise SystemExit
    assert (stopped.value.code or 0) == int((re.findall(r"# exits (\d)", line) or [0])[0]), line


def outputs(page):
    """Runs the page's snippets. Yields each `text` block that is an output, with what was printed."""
    text = page.read_text(encoding="utf-8")
    namespace = {"__name__": "snippet"}
    printed, end = None, 0
    for block in BLOCK.finditer(text):
        note, language, code = block.groups(default="")
        assert language in LANGUAGES, f"which language is this?\n{code}"
        if language == "text" and not note:
            assert printed is not None and not text[end : block.start()].strip(), (
                f"what printed this?\n{code}"
            )
            yield block, printed
        printed, end = None, block.end()
        if note.startswith("not run"):
            continue
        if note:
            Path(note.removeprefix("file: ")).write_text(code, encoding="utf-8")
        with redirect_stdout(io.StringIO()) as stream:
            if language == "python":
                exec(compile(code, str(page), "exec"), namespace)
            elif language == "attn":
                attnspec.parse(code)
            elif language == "sh":
                for line in re.findall(r"^attnspec .*", code.replace("\\\n", ""), re.MULTILINE):
                    run_command(line)
        printed = stream.getvalue()


@each_page
def test_snippets(page, tmp_path, monkeypatch):
    if page.parent.name == "reference":  # the other pages must work with no clone
        (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    for block, printed in outputs(page):
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert doctest.OutputChecker().check_output(block[3], printed, flags), (
            f"{block[3]}\nis now\n{printed}"
        )


@each_page
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@each_page
def test_no_cell_of_a_table_holds_a_paragraph(page):
    rows = re.findall(r"^\|.*", BLOCK.sub("", page.read_text()), re.MULTILINE)
    cells = [re.sub(r"\]\(.*?\)|[\[`*]", "", cell).strip() for row in rows for cell in row.split(" | ")]
    assert [cell for cell in cells if len(cell) > 155] == []


def test_the_guides_take_under_half_an_hour_at_200_words_a_minute():
    assert sum(len(page.read_text().split()) for page in GUIDES) < 30 * 200


def test_the_api_page_has_every_public_name():
    page = (DOCS / "reference/api.md").read_text()
    names = [f"{module.__name__}.{name}" for module in (attnspec, attnspec.hf) for name in module.__all__]
    assert [name for name in names if not re.search(rf":: {name}\b", page)] == []


def test_the_gallery_has_every_example_as_it_is():
    assert {file.stem for file in ROOT.glob("examples/*.attn")} == gallery.EXAMPLES.keys()
    assert gallery.PAGE.read_text(encoding="utf-8") == gallery.page(), "run `make gallery`"


def test_the_grammar_in_the_docs_is_the_parsers():
    grammar = (ROOT / "dsl/grammar.lark").read_text(encoding="utf-8")
    assert f"```lark\n{grammar}```" in (DOCS / "reference/grammar.md").read_text(encoding="utf-8")
