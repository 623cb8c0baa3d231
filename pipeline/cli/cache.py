"""`pipeline cache`."""

import argparse

from pipeline.analysis.text import figure
from pipeline.cache.store import DERIVED, cache_folder, prune, size_of, writing_to_cache
from pipeline.cli.terminal import print_table, say
from pipeline.files import user_path
from pipeline.models import named


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("pipeline cache", description="Named models, and cached builds.")
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("add", help="copy a model into the cache under a name")
    add.add_argument("name")
    add.add_argument("path", nargs="+", help="a model file or folder")
    add.add_argument("--replace", action="store_true", help="replace another model of this name")
    add.add_argument("--also", nargs="+", default=[], metavar="GLOB", help="further files, for a task of your own")
    commands.add_parser("list", help="show the named models and the space in use")
    commands.add_parser("remove", help="delete a named model").add_argument("name")
    commands.add_parser("prune", help="delete builds, downloads and row indexes, which can be made again")
    given = parser.parse_args(arguments)

    if given.command == "add":
        from pipeline.tasks.auto import AutoTask

        paths, further = list(map(user_path, given.path)), [*AutoTask().files, *given.also]
        with writing_to_cache():
            model = named.add(given.name, paths, given.replace, further)
        say(f"Stored {model.name}. Run it with: pipeline model=cache model.name={model.name}")
    elif given.command == "remove":
        named.remove(given.name)
        say(f"Removed {given.name}.")
    elif given.command == "prune":
        say(f"Freed {_megabytes(prune())} MB. Named models were kept.")
    else:
        _list()
    return 0


def _list() -> None:
    models = map(named.get, named.names())
    rows = [[m.name, m.model_format, _megabytes(size_of(m.folder)), m.sha256[:12], m.added] for m in models]
    if rows:
        print_table(["name", "format", "MB", "sha256", "added"], rows, numeric=["MB"])
    else:
        say("No named models. Store one with `pipeline cache add NAME PATH`.")
    derived = sum(size_of(cache_folder(section)) for section in DERIVED)
    say(f"\n{cache_folder()} also holds {_megabytes(derived)} MB that `pipeline cache prune` frees.")


def _megabytes(size: int) -> str:
    return figure(size / 2**20)
