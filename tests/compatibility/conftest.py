"""Fixtures for data that release 0.1.0 wrote, and for snapshots of current behaviour.

`generate_fixtures.py` wrote `fixtures/`, which never changes. After an intended change of behaviour,
rewrite a file in `snapshots/` by running its test with `S4M_UPDATE_SNAPSHOTS=1`, and review the diff:

    S4M_UPDATE_SNAPSHOTS=1 pytest tests/compatibility -k "loss_curve and default"
    S4M_UPDATE_SNAPSHOTS=1 pytest tests/compatibility -k openapi
"""

import json
import os
import shutil
from pathlib import Path

import pytest

DIRECTORY = Path(__file__).parent


@pytest.fixture(scope="session")
def extract_fixture(tmp_path_factory):
    """Return a function that unpacks `fixtures/NAME.zip` into a new directory."""

    def extract(name):
        directory = tmp_path_factory.mktemp(f"released-{name}")
        shutil.unpack_archive(DIRECTORY / "fixtures" / f"{name}.zip", directory)
        return directory

    return extract


@pytest.fixture(scope="session")
def load_snapshot():
    """Return a function that reads `snapshots/NAME.json`, first storing `actual` there if updating."""

    def load(name, actual):
        path = DIRECTORY / "snapshots" / f"{name}.json"
        if os.environ.get("S4M_UPDATE_SNAPSHOTS"):
            path.write_text(json.dumps(actual, indent=1, sort_keys=True) + "\n", encoding="utf-8")
        return json.loads(path.read_bytes())

    return load
