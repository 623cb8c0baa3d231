"""Do a run and its repetition agree?"""

from typing import Any

import numpy as np

from pipeline.analysis.comparison import DEFAULT_THRESHOLD, Case, verdict_on
from pipeline.analysis.figures import process_costs, speed_metric
from pipeline.build.convert import FULL_PRECISIONS
from pipeline.build.parity import compare
from pipeline.build.speech.parity import TranscriptParity
from pipeline.config.schema import ParityConfig
from pipeline.errors import RunError
from pipeline.files import read_json_if_present
from pipeline.records.answers import Answers
from pipeline.records.run import ANSWERS_NAME, RunRecord, hardware_of
from pipeline.records.steps import step_records

#: A `verdict`, a sentence of `detail`, and any figures.
Finding = dict[str, Any]


def on_outputs(old: RunRecord, new: RunRecord) -> Finding:
    """Compare the two runs' outputs: identical, agree, differ or unknown."""

    def same(key: str) -> bool:
        return key in old.data and old.data[key] == new.data.get(key)

    if same("output_sha256"):
        return {"verdict": "identical", "detail": "The two files have the same sha256."}
    counts = [(run.metrics.get("rows"), run.metrics.get("rows_failed")) for run in (old, new)]
    if ("output" in old.data or old.step) and counts[0] != counts[1]:
        return {"verdict": "differ", "detail": f"Rows and failed rows were {counts[0]}, and are now {counts[1]}."}
    if old.steps:
        return _on_steps(old, new)
    if same("answers_sha256"):
        verdict = "agree" if "output" in old.data or old.step else "identical"
        return {"verdict": verdict, "detail": "The sampled outputs are the same to the last bit."}
    before, after = (read_json_if_present(run.folder / ANSWERS_NAME).get("outputs") for run in (old, new))
    if not (before and after):
        return {"verdict": "unknown", "detail": f"The first run's {ANSWERS_NAME} is not at hand. Name its folder."}
    is_reduced = any(run.engine.precision not in FULL_PRECISIONS for run in (old, new))
    limits, task = ParityConfig(**new.config.parity), new.task.get("name")
    if task in ("transcribe", "speak") and (before.keys() != after.keys() or _lengths(before) != _lengths(after)):
        return {"verdict": "differ", "detail": "The samples have other columns or rows."}
    if task == "transcribe":
        is_reduced |= any(run.config.task.get("encoder_s") for run in (old, new))
        return _on_transcripts(before, after, limits, is_reduced)
    if task == "speak":
        return _on_audio(before, after)
    try:
        parity = compare(_rows(before), _rows(after), "sampled")
    except (RunError, KeyError, ValueError):
        return {"verdict": "differ", "detail": "The outputs have other names, shapes or kinds of value."}
    shortfall = parity.shortfall(limits, is_reduced)
    within = f"the largest error is {parity.max_error:.2g}, and the mean cosine {parity.cosine:.6g}"
    figures = {"max_error": parity.max_error, "cosine": parity.cosine}
    return {"verdict": "differ" if shortfall else "agree", "detail": f"On a sample, {shortfall or within}.", **figures}


def _on_steps(old: RunRecord, new: RunRecord) -> Finding:
    """Each step is judged as a run of its task and precision is. The first to differ explains the later ones."""
    before, after = step_records(old), step_records(new)
    if lost := [name for name in after if name not in before]:
        return {"verdict": "unknown", "detail": f"The first run's record of the step '{lost[0]}' is not at hand."}
    found = {name: on_outputs(before[name], step) for name, step in after.items()}
    verdict = min((each["verdict"] for each in found.values()), key=("differ", "unknown", "agree").index)
    details = [f"Step '{name}': {each['detail']}" for name, each in found.items() if each["verdict"] == verdict]
    return {"verdict": verdict, "detail": " ".join(details), "steps": found}


def _on_transcripts(before: Answers, after: Answers, limits: ParityConfig, is_reduced: bool) -> Finding:
    if before.get("language") != after.get("language"):
        return {"verdict": "differ", "detail": "On a sample, other languages were heard."}
    expected, actual = ([text for (text,) in side["prediction"]] for side in (before, after))
    parity = TranscriptParity.of(expected, actual, "sampled")
    shortfall, within = parity.shortfall(limits, is_reduced), f"the character error rate is {parity.cer:.2g}"
    verdict = "differ" if shortfall else "agree"
    return {"verdict": verdict, "detail": f"On a sample, {shortfall or within}.", "cer": parity.cer}


def _on_audio(before: Answers, after: Answers) -> Finding:
    """A file's name holds its digest. Its folder is named after the output, which is another each time."""
    if before["duration_s"] != after["duration_s"]:
        return {"verdict": "differ", "detail": "On a sample, the audio has other lengths."}
    then, now = ([path.rpartition("/")[2] for (path,) in side["audio"]] for side in (before, after))
    if then == now:
        return {"verdict": "agree", "detail": "The sampled audio is the same to the last bit."}
    return {"verdict": "unknown", "detail": "On a sample, the audio has the same lengths, but not the same bits."}


def _lengths(answers: Answers) -> set[int]:
    return set(map(len, answers.values()))


def on_timings(old: RunRecord, new: RunRecord) -> Finding:
    """Compare the two runs' timings: agree, differ or unknown."""
    case = Case({}, [old], [new])
    if reason := case.why_not_timed:
        return {"verdict": "unknown", "detail": reason}
    if not all(process_costs([run], speed_metric([old, new])) for run in (old, new)):
        return {"verdict": "unknown", "detail": "One of the runs has no timings."}
    ratio, verdict = case.ratio, verdict_on(case.ratio, DEFAULT_THRESHOLD)
    detail = f"It now takes {ratio} the time"
    if hardware_of(old.environment) != hardware_of(new.environment):
        verdict, detail = "unknown", f"{detail}, but on other hardware"
    elif ratio.interval is None:
        verdict, detail = "unknown", f"{detail}, but one process gives no interval"
    elif verdict == "inconclusive":
        verdict, detail = "unknown", f"{detail}, which cannot tell a change of {DEFAULT_THRESHOLD:.0%} from none"
    else:
        verdict = "agree" if verdict == "same" else "differ"
    return {"verdict": verdict, "detail": f"{detail}.", "ratio": ratio.value, "interval": ratio.interval}


def _rows(answers: dict[str, list[list[Any]]]) -> list[dict[str, Any]]:
    """Each row as a batch of its own, since their lengths may differ."""
    return [_apart(name, row) for name in sorted(answers) for row in answers[name]]


def _apart(name: str, row: list[Any]) -> dict[str, Any]:
    """In a cell of records, such as entities, the scores may move a little, and the texts and offsets may not."""
    floats = [value for value in row if isinstance(value, float)]
    if not (floats and any(isinstance(value, str) for value in row)):
        return {name: np.array([row])}
    exact = [str(value) for value in row if not isinstance(value, float)]
    return {name: np.array([floats]), f"{name}'s texts": np.array([exact])}
