"""The wording of a draft, shared by the terminal, the report formats and the review page."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from s4m.draft import Draft, DraftWarning, RegionChecks, Sections, Sentence

EXAMINATION = "Examination"
INDICATION = "Indication"
FINDINGS = "Findings"
IMPRESSION = "Impression"
WARNINGS = "Warnings"
INDETERMINATE = "To check (indeterminate)"
NOT_ASSESSED = "To check (not assessed)"

UNCHECKED = "[unchecked]"
UNCHECKED_NOTICE = f"{UNCHECKED} marks a sentence that no validated finding backs."
# Fills an empty field in read-only output, where a blank could be read as "normal".
EMPTY_FIELD = "[not reported]"

_BODY_HEADING = re.compile(
    rf"^[ \t]*({FINDINGS}|{IMPRESSION})[ \t]*:", re.IGNORECASE | re.MULTILINE | re.ASCII
)


class TextSection(NamedTuple):
    """A heading and the lines under it."""

    heading: str
    text: str


def format_sentences(sentences: Iterable[Sentence]) -> str:
    """Return one sentence a line, with `UNCHECKED` after each that is not checked."""
    return "\n".join(
        sentence.text if sentence.checked else f"{sentence.text} {UNCHECKED}" for sentence in sentences
    )


def get_header_sections(examination: str, indication: str) -> list[TextSection]:
    """Return the examination and the indication, each on one line. An empty one is omitted."""
    sections = (
        TextSection(EXAMINATION, _join_lines(examination)),
        TextSection(INDICATION, _join_lines(indication)),
    )
    return [section for section in sections if section.text]


def format_region_label(region: str) -> str:
    """Return the prefix of a region's line, such as "Lungs:"."""
    name = _join_lines(region)
    return f"{name[:1].upper()}{name[1:]}:"


def get_body_sections(sections: Sections, placeholder: str = EMPTY_FIELD) -> list[TextSection]:
    """Return the findings, one region a line, and the impression. `placeholder` fills each empty field."""
    findings = (
        f"{format_region_label(entry.region)} {_join_lines(entry.text) or placeholder}"
        for entry in sections.findings
    )
    return [
        TextSection(FINDINGS, "\n".join(findings) or placeholder),
        TextSection(IMPRESSION, "\n".join(map(_join_lines, sections.impression)) or placeholder),
    ]


def format_body(sections: Sections, placeholder: str = EMPTY_FIELD) -> str:
    """Return the findings and the impression as one text with headings, which `parse_body` splits."""
    return "\n\n".join(
        f"{heading.upper()}:\n{text}" for heading, text in get_body_sections(sections, placeholder)
    )


def parse_body(body: str) -> list[TextSection]:
    """Split `body` at each "Findings:" or "Impression:" that starts a line, and omit empty sections.

    Text before the first heading is findings. The texts under a repeated heading are joined.
    """
    pieces = [FINDINGS, *_BODY_HEADING.split(body)]
    texts: dict[str, list[str]] = {}
    for heading, text in zip(pieces[::2], pieces[1::2], strict=True):
        if text.strip():
            texts.setdefault(heading.capitalize(), []).append(text.strip())
    return [TextSection(heading, "\n".join(parts)) for heading, parts in texts.items()]


def get_check_sections(to_check: Sequence[RegionChecks]) -> list[TextSection]:
    """Return what is indeterminate, then what is not assessed, one region a line."""
    groups = {
        INDETERMINATE: [(checks.region, checks.indeterminate) for checks in to_check],
        NOT_ASSESSED: [(checks.region, checks.not_assessed) for checks in to_check],
    }
    sections = []
    for heading, regions in groups.items():
        lines = [
            f"{format_region_label(region)} {_join_lines(', '.join(items))}"
            for region, items in regions
            if items
        ]
        if lines:
            sections.append(TextSection(heading, "\n".join(lines)))
    return sections


def replace_image_paths(draft: Draft, names: Sequence[str]) -> Draft:
    """Return a copy in which `names` replace `draft.images`, in the reason and the warnings too."""
    # Longest first, since one path can be a prefix of another.
    replacements = sorted(zip(draft.images, names, strict=True), key=lambda pair: -len(pair[0]))

    def replace_paths(message: str) -> str:
        for path, name in replacements:
            # A bare file name such as "a" could also be a word of the message.
            if os.sep in path:
                message = message.replace(path, name)
        return message

    def get_message(warning: DraftWarning) -> str:
        if warning.code == "duplicate_view":
            # The original message names a file that is not one of `draft.images`.
            return "One file is a copy of another, and was counted once."
        if warning.view is not None and warning.message.startswith(path := draft.images[warning.view]):
            return names[warning.view] + replace_paths(warning.message.removeprefix(path))
        return replace_paths(warning.message)

    renamed = replace(draft, images=tuple(names), reason=draft.reason and replace_paths(draft.reason))
    return renamed.with_warnings(
        replace(warning, message=get_message(warning)) for warning in draft.warning_details
    )


def _join_lines(text: str) -> str:
    """Collapse white space, so that a line break in a header or a template cannot start a section."""
    return " ".join(text.split())
