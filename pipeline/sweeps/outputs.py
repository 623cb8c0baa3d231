"""Each job of a predict sweep writes a file of its own."""

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.cache.store import key_of
from pipeline.config.grid import values_in
from pipeline.config.schema import PredictConfig
from pipeline.errors import RequestError
from pipeline.files import is_uri, user_path
from pipeline.records.parts import names_a_folder

#: What means the same on every disk, in every store and to a shell.
HARMLESS = re.compile(r"[a-z0-9_.-]+")
LONGEST_VALUE, LONGEST_TAG, DIGITS = 40, 120, 6


@dataclass
class Outputs:
    swept: Collection[str]
    #: Whether the swept values go into the names. If not, the user's names tell the jobs apart.
    are_named: bool = False
    _places: dict[tuple[str, ...], str] = field(default_factory=dict)

    def see(self, job: tuple[str, ...], config: Mapping[str, Any]) -> None:
        if output := _output_of(config):
            self._places[job] = output

    def settle(self, as_given: str, sees_all: bool) -> None:
        """Choose how the files are named. `as_given` is job.output with its interpolations."""
        outputs, self._places = self._places, {}
        if not sees_all:
            self.are_named = not any(f"${{{key}" in as_given for key in (*self.swept, "hydra:job"))
            self.are_named &= "job.output" not in self.swept and len(set(outputs.values())) == 1
            return
        places = {_place_of(output) for output in outputs.values()}
        self.are_named = len(outputs) > len(places) == 1 and "job.output" not in self.swept
        writers: dict[str, tuple[str, ...]] = {}
        for job, output in {} if self.are_named else outputs.items():
            if (first := writers.setdefault(_place_of(output), job)) != job:
                keys = ", ".join(key for key, value in values_in(job).items() if values_in(first).get(key) != value)
                raise RequestError(
                    f"Two jobs that differ in {keys} would both write {output}. Give job.output one plain name, and "
                    f"each job adds its swept values to it; or put each swept key in it as ${{KEY}}."
                )

    def placed(self, config: dict[str, Any], overrides: Sequence[str], number: int, claims: Path) -> dict[str, Any]:
        """The job's config, with an output that no other job has claimed in the folder `claims`."""
        if not (output := _output_of(config)):
            return config
        if self.are_named:
            output = tagged(output, {key: value for key, value in values_in(overrides).items() if key in self.swept})
        # A sweeper may come back to the same values, and a grid may list one twice.
        while not _claim(claims, output, number):
            output = tagged(output, {"job": number})
        return config | {"job": config["job"] | {"output": output}}


def tagged(output: str, values: Mapping[str, Any]) -> str:
    """The name with the values before its suffix. It depends on nothing else, so a resumed sweep finds it again."""
    tag = "".join(f"_{_harmless(key)}={_harmless(_as_text(values[key]))}" for key in sorted(values))
    if len(tag) > LONGEST_TAG:
        tag = f"{tag[: LONGEST_TAG - DIGITS - 1]}-{key_of(tag)[:DIGITS]}"
    stem, suffix = (output.rstrip("/"), "/") if names_a_folder(output) else posixpath.splitext(output)
    return f"{stem}{tag}{suffix}"


def _as_text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else "null" if value is None else str(value)


def _harmless(text: str) -> str:
    """A text that had to be changed gains a digest, so that two stay apart. So does one with capitals."""
    if HARMLESS.fullmatch(text) and len(text) <= LONGEST_VALUE:
        return text
    words = "-".join(re.findall(r"[A-Za-z0-9_.]+", text))
    # Paths and repositories differ at their ends.
    return f"{words[-LONGEST_VALUE:]}-{key_of(text)[:DIGITS]}".lstrip("-")


def _output_of(config: Mapping[str, Any]) -> str | None:
    """A job of the user's own may mean anything by `output`, unless it is built on predict's keys."""
    job = config["job"]
    is_named = job.get("_target_") == PredictConfig._target_ or not names_a_folder(job.get("output"))
    return job.get("output") if "overwrite" in job and is_named else None


def _place_of(output: str) -> str:
    # Some disks do not tell capitals apart.
    return output.rstrip("/") if is_uri(output) else str(user_path(output).resolve()).casefold()


def _claim(claims: Path, output: str, number: int) -> bool:
    """Whether the output is this job's. A scheduler may start a job twice."""
    claims.mkdir(exist_ok=True)
    claim = claims / key_of(_place_of(output))
    with suppress(FileExistsError), claim.open("x") as file:
        file.write(f"{number}\n")
    return claim.read_text() == f"{number}\n"
