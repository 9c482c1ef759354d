import os
import re
import subprocess
import sys
from pathlib import Path

GUIDE = (Path(__file__).parents[2] / "docs/guide.md").read_text()


def examples(language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE)
    return "".join(blocks)


def test_the_guide_runs_as_it_is_written(tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for program in (["sh", "-ec", examples("sh")], [sys.executable, "-c", examples("python")]):
        finished = subprocess.run(
            program,
            cwd=tmp_path,
            env=os.environ | {"PATH": path},
            capture_output=True,
            text=True,
            check=False,
        )
        assert finished.returncode == 0, finished.stderr
    assert (tmp_path / "predictions.csv").exists()
    assert (tmp_path / "from-python/report.html").exists()
