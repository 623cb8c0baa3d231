"""Frozen folders of tiny models, and a process that has only the packages which one names."""

import json
import os
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pyarrow as pa
from packaging.requirements import Requirement

import pipeline
from pipeline.export.freeze import freeze
from pipeline.frozen.manifest import read_manifest, write_manifest
from pipeline.predictor.opening import built_context

REPOSITORY = Path(pipeline.__file__).parents[1]
THAW = """
import sys
from pathlib import Path
import pyarrow as pa
from pipeline.export.thaw import thaw

def no_network(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), arguments

sys.addaudithook(no_network)
with thaw(Path(sys.argv[1]), files_as_bytes=True) as predictor:
    table = predictor.predict(pa.ipc.open_stream(Path("rows.arrow").read_bytes()).read_all())
with pa.ipc.new_stream("results.arrow", table.schema) as writer:
    writer.write_table(table)
"""


def frozen(model, *overrides, to="frozen"):
    source = [f"model={model}"] if isinstance(model, str) else ["model=files", f"model.path={model}"]
    given = [*source, "device=cpu", "stages.build.reference=false", *overrides]
    return freeze(built_context(given, None, "config"), Path(to))


def edited(folder, change):
    """Change build.json as if it had been exported so, with checksums that fit."""
    said = json.loads((file := Path(folder, "build.json")).read_text())
    change(said)
    file.write_text(json.dumps(said))
    resealed(folder)


def resealed(folder):
    summary = {key: value for key, value in read_manifest(Path(folder)).items() if key not in ("format", "files")}
    Path(folder, "frozen.json").unlink()
    write_manifest(Path(folder), summary)


def predicted_with_only(packages, folder, rows):
    """The results from a process that sees those packages and what they require, and has no cache and no home."""
    (site := Path("site").absolute()).mkdir()
    wanted, seen = [(name, "") for name in packages], set()
    while wanted:
        seen.add(each := wanted.pop())
        found = distribution(each[0])
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(found.locate_file(top))
        for needed in map(Requirement, found.requires or ()):
            if not needed.marker or needed.marker.evaluate({"extra": each[1]}):
                wanted += {(needed.name, extra) for extra in ("", *needed.extras)} - seen
    with pa.ipc.new_stream("rows.arrow", rows.schema) as writer:
        writer.write_table(rows)
    nowhere = dict.fromkeys(("PIPELINE_CACHE", "HF_HOME"), f"{os.devnull}/nowhere")
    env = {**os.environ, **nowhere, "PYTHONPATH": f"{site}{os.pathsep}{REPOSITORY}"}
    done = subprocess.run([sys.executable, "-S", "-c", THAW, folder], env=env, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return pa.ipc.open_stream(Path("results.arrow").read_bytes()).read_all()
