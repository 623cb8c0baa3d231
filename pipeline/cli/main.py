"""The `pipeline` command. It imports only what the chosen subcommand needs."""

import gc
import io
import os
import pkgutil
import sys
import textwrap
import threading
from collections.abc import Sequence
from pathlib import Path

from pipeline.config import BUNDLED
from pipeline.errors import PipelineError, printable
from pipeline.process.garbage import collect_rarely

SUBCOMMANDS = {
    "devices": "pipeline.cli.devices:main",
    "conformance": "pipeline.cli.conformance:main",
    "cache": "pipeline.cli.cache:main",
    "runs": "pipeline.cli.runs:main",
    "history": "pipeline.cli.history:main",
    "report": "pipeline.cli.report:main",
    "compare": "pipeline.cli.compare:main",
    "reproduce": "pipeline.cli.reproduce:main",
    "tune": "pipeline.cli.tune:main",
    "export": "pipeline.cli.export:main",
    "sync": "pipeline.cli.tracking:sync_main",
    "server": "pipeline.cli.tracking:server_main",
    "ui": "pipeline.cli.tracking:ui_main",
}
INTERRUPTED = 130
# Only a hint, to save starting the tracker ahead of a config that will not use it.
UNTRACKED = ("tracking=none", "--cfg", "--info", "--shell-completion", "-sc", "--version")


def console_script() -> int:
    # The process is short and makes little garbage; looking for it would only delay the start and the exit.
    collect_rarely()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As standard error does, so that a name that the locale lacks cannot fail a finished run.
        sys.stdout.reconfigure(errors="backslashreplace")
    code = main(owns_process=True)
    gc.freeze()
    return code


def main(argv: Sequence[str] | None = None, owns_process: bool = False) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        return _dispatch(arguments, owns_process)
    except PipelineError as error:
        _report(error)
        return error.exit_code
    except KeyboardInterrupt:
        _complain("Interrupted.")
        return INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has left. Keep Python's last flush from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        _complain(f"error: {error}. Check the disk's free space and the folder's permissions.")
        return 1


def _dispatch(arguments: list[str], owns_process: bool) -> int:
    if arguments and arguments[0] in SUBCOMMANDS:
        return int(pkgutil.resolve_name(SUBCOMMANDS[arguments[0]])(arguments[1:]))
    if {"-h", "--help"} & set(arguments) or arguments == ["help"]:
        names = {group: sorted(file.stem for file in (BUNDLED / group).glob("*.yaml")) for group in ("engine", "task")}
        lists = {group: textwrap.fill(" ".join(own), 70).replace("\n", f"\n{'':9}") for group, own in names.items()}
        print(Path(__file__).with_name("help.txt").read_text(encoding="utf-8").format(**lists), end="")
        return 0
    return _run(arguments, owns_process)


def _run(arguments: list[str], owns_process: bool) -> int:
    # The helpers need these too, and inherit them if they are forked.
    import pipeline.config.bundled
    import pipeline.runs.environment  # noqa: F401
    from pipeline.process.forks import CAN_FORK
    from pipeline.runs.helpers import Helpers
    from pipeline.tracking.helper import Helper
    from pipeline.tracking.tracker import Tracker

    given = [word.partition("=")[2] for word in arguments if word.startswith("tracking.uri=")]
    uri = given[-1] if given else os.environ.get("MLFLOW_TRACKING_URI")
    is_tracked = not any(word.startswith(UNTRACKED) for word in arguments)
    # Where a standard stream is closed, a pipe would take its number. A debugger or a profiler may run threads.
    may_fork = owns_process and CAN_FORK and all((sys.stdin, sys.stdout, sys.stderr)) and threading.active_count() == 1
    early = Helper(not uri or "sqlite:" in uri, may_fork=may_fork) if is_tracked else None
    with Helpers(Tracker(early), may_fork) as helpers:
        from pipeline.cli.run import main as run_main
        from pipeline.runs.progress import status_lines

        with status_lines():
            return run_main(arguments, helpers)


def _report(error: PipelineError) -> None:
    _complain(f"error: {error}")
    if record := error.record:
        for warning in record.warnings:
            _complain(f"warning: {warning}")
        failed, folder = f"The {record.error.stage if record.error else 'run'} stage", record.folder
        if record.steps and (step := record.steps[-1]).status != "finished":
            failed, folder = f"The step '{step.name}'", folder / "steps" / step.name
        _complain(f"{failed} failed. Its log: {folder / 'run.log'}")


def _complain(text: str) -> None:
    print(printable(text), file=sys.stderr)
