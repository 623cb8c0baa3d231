"""The arguments that subcommands share with a run."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.runs.launch import Launch


def parser_for(name: str, description: str, overrides: str, **positional: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"pipeline {name}", description=description)
    for argument, meaning in positional.items():
        parser.add_argument(argument, metavar=argument.upper(), help=meaning)
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help=overrides)
    parser.add_argument("--config-dir", "-cd", metavar="DIR", help="a folder with your own YAML and modules")
    parser.add_argument("--config-name", "-cn", metavar="NAME", default="config", help="the primary config in it")
    return parser


def add_trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trust", action="store_true", help="let a stored config name code")


@contextmanager
def launched(flags: argparse.Namespace, sweeping: bool = False) -> Iterator["Launch"]:
    # Hydra takes longer to import than `pipeline runs` takes in all.
    from pipeline.runs.launch import Launch
    from pipeline.runs.progress import status_lines

    overrides: Sequence[str] = flags.overrides
    with status_lines(), Launch(overrides, flags.config_dir, flags.config_name, sweeping) as launch:
        yield launch
