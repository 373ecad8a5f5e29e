from dataclasses import replace

import pytest
from structured_draft import SECTIONS, make_draft

from s4m.draft import DraftWarning, RegionFindings
from s4m.draft_text import format_body, get_body_sections, parse_body, replace_image_paths


def test_a_formatted_body_parses_to_its_sections():
    assert parse_body(format_body(SECTIONS)) == get_body_sections(SECTIONS)


def test_a_line_break_in_a_template_cannot_start_a_section():
    sections = replace(SECTIONS, findings=(RegionFindings("lungs\nleft", "Clear.\nIMPRESSION: Normal."),))
    findings, impression = parse_body(format_body(sections))
    assert findings.text == "Lungs left: Clear. IMPRESSION: Normal."
    assert impression.text == "\n".join(SECTIONS.impression)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("No heading.", [("Findings", "No heading.")]),
        ("FINDINGS:\nOne.\n\nIMPRESSION:\n", [("Findings", "One.")]),
        (
            "One.\nfindings: Two.\n Impression : Three.",
            [("Findings", "One.\nTwo."), ("Impression", "Three.")],
        ),
        ("IMPRESSION: One.\nFINDINGS: Two.", [("Impression", "One."), ("Findings", "Two.")]),
        ("My impression: one.", [("Findings", "My impression: one.")]),
    ],
)
def test_parsing_keeps_all_text_under_its_heading(body, expected):
    assert parse_body(body) == expected


def test_paths_are_replaced_in_the_reason_and_the_warnings():
    warnings = [
        DraftWarning("view_excluded", "a has a border.", 0),
        DraftWarning("duplicate_view", "/x/copy is a copy of /x/b, and was counted once."),
        DraftWarning("both_sides", "/x/b2 and /x/b show a left and a right side."),
    ]
    draft = make_draft(("a", "/x/b", "/x/b2"), reason="/x/b2: damaged").with_warnings(warnings)
    renamed = replace_image_paths(draft, ["View 1", "View 2", "View 3"])
    assert renamed.reason == "View 3: damaged"
    assert renamed.warnings == (
        "View 1 has a border.",
        "One file is a copy of another, and was counted once.",
        "View 3 and View 2 show a left and a right side.",
    )
    assert "/x/" not in str(renamed.to_dict())
