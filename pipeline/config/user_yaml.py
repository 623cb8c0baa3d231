"""A user's YAML file, as a config for Hydra."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf._utils import get_yaml_loader
from omegaconf.errors import OmegaConfBaseException

from pipeline.config.text_keys import child_key, lists_words, names_entries, stays_text
from pipeline.config.yaml_limits import check_shape
from pipeline.errors import RequestError, brief

#: The lines above a file's first key: blank ones, comments, directives and `---`.
PREAMBLE = re.compile(r"(?:(?:%.*|(?:---)?[ \t]*(?:#.*)?)(?:\n|\Z))*")
PACKAGE = re.compile(r"^(?:---)?[ \t]*#[ \t]*@package[ \t]+(\S+)[ \t]*(?:#.*)?$", re.MULTILINE)


@dataclass(frozen=True)
class Scalar:
    """A number, a boolean or null, with the text that spelt it."""

    value: Any
    typed: str


@dataclass
class UserConfig(ConfigResult):
    """A file's config. Which of its values are text depends on where the defaults list puts it."""

    tree: Any = None

    def placed_at(self, package: str) -> DictConfig:
        body = {key: value for key, value in self.tree.items() if key != "defaults"}
        return DictConfig(_settled(body, package))


class UserConfigSource(FileConfigSource):
    """Reads a user's YAML. Hydra's reader has no limits, takes `# @package` only from the top, and names no file."""

    @staticmethod
    def scheme() -> str:
        return "user"

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        try:
            text = file.read_text(encoding="utf-8-sig")
            tree = _read(text, file)
            config = OmegaConf.create(_settled(tree, ""))
        except UnicodeDecodeError as error:
            raise RequestError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            tabs = " Indent with spaces, not tabs." if "\t" in text else ""
            raise RequestError(f"{file}{line} is not valid YAML: {error.problem}.{tabs}") from error
        except (yaml.YAMLError, OmegaConfBaseException, OSError, ValueError) as error:
            raise RequestError(f"Cannot read {file}: {brief(error)}.") from error
        return UserConfig(self.provider, f"user://{self.path}", config, {"package": _package(text)}, tree=tree)


def _read(text: str, file: Path) -> dict[Any, Any]:
    check_shape(text, file)
    loader = get_yaml_loader()
    for tag in (f"tag:yaml.org,2002:{kind}" for kind in ("int", "float", "bool", "null")):
        loader.add_constructor(tag, _scalar)
    tree = yaml.load(text, loader)
    if tree is None or (isinstance(tree, Scalar) and tree.value is None):
        return {}
    if not isinstance(tree, dict):
        found = "a list" if isinstance(tree, list) else "one value"
        raise RequestError(f"{file} holds {found}. A config is a mapping of keys to values.")
    return tree


def _scalar(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> Scalar:
    return Scalar(yaml.SafeLoader.yaml_constructors[node.tag](loader, node), node.value)


def _package(text: str) -> str | None:
    preamble = PREAMBLE.match(text)
    found = PACKAGE.search(preamble[0]) if preamble else None
    return found[1] if found else None


def _settled(tree: Any, key: str) -> Any:
    """The tree at `key`, with each `Scalar` as its value or its text."""
    if isinstance(tree, dict):
        names = ((n.typed if names_entries(key) else n.value) if isinstance(n, Scalar) else n for n in tree)
        return {name: _settled(child, child_key(key, name)) for name, child in zip(names, tree.values(), strict=True)}
    if isinstance(tree, list | tuple):
        return [each.typed if isinstance(each, Scalar) and lists_words(key) else _settled(each, key) for each in tree]
    if isinstance(tree, Scalar):
        return tree.typed if tree.value is not None and stays_text(key, tree.typed, tree.value) else tree.value
    return tree
