"""Errors for text that does not parse, each with the likely fix."""

from __future__ import annotations

import re
from collections.abc import Sequence

from attnspec.compiler.ir import PatternError
from attnspec.dsl.syntax import DECLARATIONS, END, TIMES, Source, Span, Token, did_you_mean

PATH_FIX = "read a file with attnspec.load(path)"
SEPARATE_LAYERS = "separate layers with ';' or a line end"

_PATH = re.compile(r"[^\n#;()]*\.attn|[\w.~:-]*[/\\][\w.~:/\\-]*|[\w-]+\.[a-z]+", re.IGNORECASE)
_EXPONENT = re.compile(r"\^\s*[2-9]")

_CHARACTER_FIXES = {
    "!": "write '~' before a pattern, and 'not' before a condition",
    "^": "there are no bitwise operators: write a bit with '//' and '%', and 'a != b' for one of two",
    "?": "write 'a if condition else b'",
    ":": "write '=' to give a value; an input takes no slices, but one index for each axis",
    "\\": "a statement runs on where its line ends in '&', '|' or ','",
    "≤": "write '<='",
    "≥": "write '>='",
    "≠": "write '!='",
    **dict.fromkeys("−–—", "write '-'"),
    **dict.fromkeys("{}", "use parentheses"),
    **dict.fromkeys("\"'“”‘’`", "remove the quotes"),
}

# Each is tried on the whole statement, as words with one space between them and `»` before the
# word that the parser refused. The first that matches gives the fix.
_NAME, _NUMBER = r"[a-z_]\w*", r"[\d.][\w.]*"
_STATEMENT_FIXES = [
    (rf"^GRID .* » {_NAME} = ", "separate axes with ','"),
    (r"^(?:GRID|grid) ", "name each axis, slowest first: 'grid y=14, x=14', perhaps with 'from 1'"),
    (r"& » &", "write '&' between patterns, and 'and' between conditions"),
    (r"\| » \|", "write '|' between patterns, and 'or' between conditions"),
    (rf"» // |// {_NAME} » {_NAME} ", "a comment starts with '#'"),
    (r"(?:» = |= » )([<>])", "write '{0}='"),
    (r"> » > (\w+) ", "there are no shifts: write '// 2 ** {0}'"),
    (r"< » < (\w+) ", "there are no shifts: write '* 2 ** {0}'"),
    (r"> » >|< » <", "there are no shifts: divide or multiply by a power of two"),
    (r"< » >", "write '!='"),
    (r"== » =", "write '=='"),
    (rf"^(?:» )?(?:x )?({_NUMBER}) (?:» )?(?:x )?(?:» )?[a-z(]", "the count comes last: 'local(8) x{0}'"),
    (rf"^x({_NUMBER}) » ", "the count comes last: 'local(8) x{0}'"),
    (r"(\d+) » , (\d\d\d)\b", "write {0}{1}, with no comma"),
    (r"^(?:layers|input) » =", "remove the '='"),
    (r"^(?:let|def|input) » (?!x\b)([a-z]+) ", "'{0}' is a word of the language: choose another name"),
    (rf"^let ({_NAME}) » \(", "a name with parameters is defined by 'def {0}(...) = ...'"),
    (rf"^(?:let|def) {_NAME} (?:\( [^=]*\) )?»", "write '=' and then the value"),
    (r"^(?:let|def) .* » (?:x|with) ", "repeats and options go where the name is used as a layer"),
    (r"^(heads|kv_heads|head_dim|d_model|layer_params) » =", "write 'model {0}=...'"),
    (r"\] » \[", "an input takes all its indices at once: 'table[h, i - j]'"),
    (r"score (?:[-+*/] » =|» [-+*/] =)", "write 'score = qk + ...'"),
    (r"^(softcap|scale|score) » =", "options follow a layer: 'global with {0}=...'"),
    (rf"^({_NAME}) » =", "write 'let {0} = ...'"),
    (r"^» with ", "'with' stays on the line of its layer"),
    (r" x \S+ » with ", "'with' stands before the repeat: 'local(8) with alibi x2'"),
    (r" x \S+ » [&|] ", "a repeat comes last, and covers the whole pattern"),
    (r" with .* » (?:with|and) ", "separate options with ','"),
    (rf"(?:^model|with|,) (softcap|scale|\w*heads|\w+_\w+) » ({_NUMBER})", "write '{0}={1}'"),
    (r"(?:^model|with) .*» (?:softcap|scale|score|alibi|\w*heads|\w+_\w+) ", "separate settings with ','"),
    (r"» (softcap|scale|score|alibi|sink_logits) ", "write 'with {0}'"),
    (r"» = ", "write '==' to compare"),
    (r"^input .* » \[", "an input is declared by its name alone"),
    (r"^(?!let |def |model |input |layers ).*» , ", SEPARATE_LAYERS),
    (
        r" x (?:» |\S+ » (?:[-+*/%]|\*\*|//) )",
        "a count is a number, a name or in parentheses: 'x(2 * depth)'",
    ),
    (rf"(?:\)|global|full|mamba|mixer) » ({_NUMBER}) $", "write 'x{0}' to repeat a layer"),
    (rf"\b({_NAME}) » ({_NUMBER}(?: , {_NUMBER})*) ", "write '{0}({1})'"),
    (r"^where » ", "write 'where(condition)'"),
    (r"\d » [km] |\d[km] » i?b ", "a number's suffix is 'k' or 'M', with no space, on a whole number"),
    (rf"\d » {_NUMBER} ", "write a number without spaces, and ',' between arguments"),
    (r"» x([a-z_]\w*) ", "write 'x {0}' to repeat by a name"),
    (r"\d » [ijhn(] ", "write '*' to multiply"),
    (r" if (?!.* else ).*»", "'if' needs an 'else'"),
    (r"^(bidirectional|cross) » ", "put ';' or a line end after '{0}'"),
    (r"[\w)] » (?:[a-z_]|\(|~)", "join patterns with '|' or '&', and separate layers with ';'"),
]


def looks_like_path(text: str) -> bool:
    return len(text) < 4096 and _PATH.fullmatch(text.strip()) is not None


def unexpected_character(source: Source, offset: int, follows_number: bool) -> PatternError:
    """Returns the error for a character that starts no token."""
    character = source.text[offset]
    fix = _CHARACTER_FIXES.get(character, "")
    if character == "^" and (follows_number or _EXPONENT.match(source.text, offset)):
        fix = "write '**' for a power"
    return Span(source, offset, offset + 1).error(f"unexpected character {character!r}", fix)


def unexpected_token(tokens: Sequence[Token], index: int) -> PatternError:
    """Returns the error for the token that the parser refused, which may be the end of a statement."""
    # The fix is guessed from the statement around that token, as far as it is near.
    start = stop = index
    while start > max(index - 200, 0) and tokens[start - 1] != END:
        start -= 1
    while stop < index + 10 and tokens[stop] not in (END, ""):
        stop += 1
    fix = _fix([token[:40].replace(TIMES, "x") for token in tokens[start:stop]], index - start)
    if stop > index:
        return tokens[index].span.error(f"unexpected '{tokens[index].span.brief}'", fix)
    last = tokens[index - 1].span
    return Span(last.source, last.end, last.end).error(f"the statement stops short after '{last.brief}'", fix)


def _fix(texts: list[str], refused: int) -> str:
    if refused == 1 and texts[0] not in DECLARATIONS and (fix := did_you_mean(texts[0], DECLARATIONS)):
        return fix
    statement = " ".join([*texts[:refused], "»", *texts[refused:], ""])
    for regex, fix in _STATEMENT_FIXES:
        if match := re.search(regex, statement):
            return fix.format(*(group.replace(" ,", ",") for group in match.groups()))
    return ""
