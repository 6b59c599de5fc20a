"""Sphinx's settings for the manual. `make docs` builds it."""

from typing import ClassVar

from pygments import token
from pygments.lexer import RegexLexer, words
from pygments.lexers.special import TextLexer

import attnspec

project = "attnspec"
release = attnspec.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

html_theme = "furo"
html_title = f"attnspec {release}"
html_show_copyright = False
html_copy_source = False
html_static_path = ["static"]
html_css_files = ["manual.css"]

myst_heading_anchors = 4  # links to headings are written as GitHub reads them
default_role = "code"  # docstrings put code in single backticks
autodoc_typehints = "none"  # their prose gives the types, with the shapes
autodoc_member_order = "bysource"

_KEYWORDS = "bidirectional cross def else from grid if input layers let model requires with".split()  # noqa: SIM905


class PatternLexer(RegexLexer):
    """Highlights pattern files."""

    tokens: ClassVar = {
        "root": [
            (r"#.*", token.Comment),
            (words(_KEYWORDS, suffix=r"\b"), token.Keyword),
            (r"(and|or|not|in)\b", token.Operator.Word),
            (r"x\d+\b|×\d*", token.Keyword),
            (r"(global|full|causal|mamba|mixer)\b|[A-Za-z_]\w*(?=\()", token.Name.Function),
            (r"(i|j|h|b|n|layer|qk)\b", token.Name.Builtin),
            (r"\d[\d_.]*(e[-+]?\d+|[kM])?", token.Number),
            (r"\w+|\s+", token.Text),
            (r"[-+*/%<>=!~&|]", token.Operator),
            (r".", token.Punctuation),
        ]
    }


def setup(app):
    app.add_lexer("attn", PatternLexer)
    app.add_lexer("lark", TextLexer)
