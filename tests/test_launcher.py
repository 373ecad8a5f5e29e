import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_missing_python_is_named_and_the_environment_is_kept(tmp_path):
    for name in ("run.py", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".python-version").write_text("3.999\n")
    (kept := tmp_path / ".venv" / "lib").mkdir(parents=True)
    result = subprocess.run([sys.executable, tmp_path / "run.py", "demo"], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("S4M needs Python 3.999.")
    assert kept.exists()
