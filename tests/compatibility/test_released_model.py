"""A model directory that release 0.1.0 wrote gives the same predictions."""

import json
import math

import pytest
import torch

import s4m


def get_values(draft, key):
    return {finding["name"]: finding[key] for finding in draft["findings"] if finding[key] is not None}


def get_logits(draft):
    return {name: math.log(p / (1 - p)) for name, p in get_values(draft, "probability").items()}


def get_present_findings(draft):
    return {name for name, decision in get_values(draft, "decision").items() if decision == "present"}


@pytest.mark.parametrize("device", ["cpu", "cuda"], ids=["onnx", "pytorch"])
def test_released_model_gives_the_same_predictions(device, extract_fixture, monkeypatch):
    # `device="cuda"` selects the PyTorch runtime, which these patches keep on the CPU.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.nn.Module, "cuda", lambda module: module)
    directory = extract_fixture("model")
    reporter = s4m.load(directory / "model", device=device)
    expected_drafts = json.loads((directory / "expected" / "drafts.json").read_bytes())
    assert set().union(*map(get_present_findings, expected_drafts)) == {"effusion", "fracture"}

    for expected in expected_drafts:
        (draft,) = reporter.report(directory / expected["images"][0])
        actual = draft.to_dict()
        for key in ("status", "part", "part_seen"):
            assert actual[key] == expected[key]
        assert get_present_findings(actual) == get_present_findings(expected)
        assert get_values(actual, "threshold") == pytest.approx(get_values(expected, "threshold"))
        # Probabilities near 0 and 1 would hide a change that their logits show.
        assert get_logits(actual) == pytest.approx(get_logits(expected), rel=5e-3)
        assert draft.text
