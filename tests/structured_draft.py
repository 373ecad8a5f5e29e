"""A structured chest draft with every kind of section and decision."""

from dataclasses import replace

from s4m.draft import Draft, DraftWarning, Finding, RegionChecks, RegionFindings, Sections, Sentence

SENTENCES = (
    Sentence("Possible left lower zone opacity.", True, ("opacity",)),
    Sentence("No pneumothorax.", True, ("pneumothorax",)),
    Sentence("The heart is enlarged.", True, ("cardiomegaly",)),
)
SECTIONS = Sections(
    examination="Chest radiograph: PA and lateral views",
    views=("PA", "lateral"),
    indication="Cough for three weeks",
    findings=(
        RegionFindings("Lungs", SENTENCES[0].text),
        RegionFindings("Pleura", SENTENCES[1].text),
        RegionFindings("Heart", SENTENCES[2].text),
        RegionFindings("Medical devices", ""),
    ),
    impression=("Possible left opacity.", "Cardiomegaly."),
)
TO_CHECK = (
    RegionChecks("Lungs", not_assessed=("fibrosis", "granuloma")),
    RegionChecks("Pleura", indeterminate=("effusion",), not_assessed=("pleural thickening",)),
)
FINDINGS = (
    Finding("cardiomegaly", "present", True, 0.81, 0.4, None, 0.7, 0.6, None, 0.1, "300 adult chests"),
    Finding("opacity", "present", True, 0.45, 0.3, None, 0.5, 0.4, None, 0.1, "300 adult chests"),
    Finding("effusion", "indeterminate", True, 0.2, 0.5, None, 0.8, 0.7, None, 0.05, "300 adult chests"),
    Finding("pneumothorax", "absent", True, 0.01, rule_out_threshold=0.04, population="900 adult chests"),
    Finding("granuloma", "unchecked", False, 0.1),
)


def make_draft(images=("/private/export/a.dcm", "/private/export/a.dcm.2"), **changes):
    """Return a draft of `images`, with a warning about the last one."""
    view = len(images) - 1
    draft = Draft(
        "study-1",
        tuple(images),
        "chest",
        "drafted",
        " ".join(sentence.text for sentence in SENTENCES),
        sentences=SENTENCES,
        findings=FINDINGS,
        sections=SECTIONS,
        to_check=TO_CHECK,
        views_used=tuple(range(len(images))),
    ).with_warnings([DraftWarning("orientation_corrected", f"{images[view]} was rotated.", view)])
    return replace(draft, **changes)
