"""Run a stored run again, and say how the two agree."""

from pipeline.files import user_path
from pipeline.records.run import RunRecord, sections
from pipeline.replay.restore import restore
from pipeline.replay.unchanged import require_same_models
from pipeline.runs.chain import supervisor_for
from pipeline.runs.launch import Launch, make_folder
from pipeline.runs.supervisor import RunRequest


def reproduce(old: RunRecord, launch: Launch, trust: bool) -> RunRecord:
    restored = restore(old, launch, trust)
    # Imported only now, so that a refusal is quick.
    from pipeline.replay.agreement import on_outputs, on_timings

    def judge(new: RunRecord) -> None:
        require_same_models(old, new)
        if old.status == "finished":
            new.reproduces.update(sections({"outputs": on_outputs(old, new), "timings": on_timings(old, new)}))

    folder, overrides = make_folder(user_path(restored.config["output_dir"])), [*old.overrides, *launch.overrides]
    link = {"id": old.id} | ({"run_id": old.run_id} if old.run_id else {})
    request = RunRequest(restored.config, folder, overrides, reproduces=link, on_finished=judge)
    return supervisor_for(restored.placed(request), launch.helpers).run()
