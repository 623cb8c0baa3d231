import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.makers import records

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.thorough)])
def test_an_installed_copy_runs_from_an_empty_folder(route, tmp_path):
    def call(*command, cwd=tmp_path):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.check_output(command, cwd=cwd, env=environment, text=True)

    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "outputs", "__pycache__"))
    if route == "wheel":
        call(sys.executable, "-m", "build", "--outdir", "dist", source)
        (package,) = tmp_path.glob("dist/*.whl")
    else:
        for step in ("init -q", "add .", "-c user.name=test -c user.email=test@example.org commit -qm test"):
            call("git", *step.split(), cwd=source)
        package = f"git+{source.as_uri()}"
    call(sys.executable, "-m", "venv", "env")
    call("env/bin/pip", "install", "--quiet", "--no-deps", package)
    shutil.rmtree(source)
    # Borrow the dependencies. A path listed here brings none of its own .pth files, so the checkout stays out.
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    (empty := tmp_path / "empty").mkdir()
    assert str(tmp_path) in call("env/bin/python", "-c", "from pipeline.config.loader import BUNDLED; print(BUNDLED)")
    assert "p50 ms" in call(tmp_path / "env/bin/pipeline", "experiment=smoke", cwd=empty)
    assert records(empty / "outputs")[0].run_id
