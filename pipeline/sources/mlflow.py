"""Models in MLflow: our own exports, and those logged with its onnx or pytorch flavour."""

import logging
import re
from pathlib import Path

from pipeline.cache.store import cached_fact, cached_folder, key_of
from pipeline.config.schema import MlflowConfig
from pipeline.errors import PipelineError, RequestError, brief
from pipeline.models.layout import locate
from pipeline.models.model import Model
from pipeline.sources.base import Source, exported
from pipeline.tracking.store import connect, fail_fast, resolve_uri

log = logging.getLogger(__name__)
REGISTERED = re.compile(r"models:/(?P<name>[^/@]+)(?:/(?P<version>[^/]+)|@(?P<alias>[^/]+))/?")


class MlflowSource(MlflowConfig, Source):
    def load(self) -> Model:
        if not self.uri.startswith(("models:/", "runs:/")):
            raise RequestError(
                f"model.uri is '{self.uri}'. Write models:/NAME/VERSION, models:/NAME@ALIAS or runs:/ID/PATH; "
                "for a saved folder use model=files."
            )
        store = resolve_uri(self.tracking_uri, self.output_dir)
        try:
            uri, revision, created = self._pin(store)
            folder, _ = cached_folder("downloads", key_of(uri, created), lambda to: _download(store, uri, to))
        except PipelineError:
            raise
        except Exception as error:
            raise RequestError(
                f"Cannot fetch {self.uri} from {store}: {brief(error)}. Check model.uri and tracking.uri."
            ) from error
        if model := exported(folder, "mlflow", self.uri, revision):
            return model
        return self._read_screened(locate([folder]), self.trust, source="mlflow", name=self.uri, revision=revision)

    def _pin(self, store: str) -> tuple[str, str | None, int | None]:
        """A URI that never moves, its version, and a stamp that tells same-named versions of two stores apart."""
        match = REGISTERED.fullmatch(self.uri)
        if not match:
            return self.uri, None, None
        name, wanted = match["name"], match["version"] or ""

        def look_up() -> tuple[str, str, int]:
            fail_fast()
            client = connect(store)
            if match["alias"]:
                found = client.get_model_version_by_alias(name, match["alias"])
            elif wanted.isdigit():
                found = client.get_model_version(name, wanted)
            else:
                versions = client.get_latest_versions(name, None if wanted == "latest" else [wanted])
                found = max(versions, key=lambda version: int(version.version))
            return f"models:/{name}/{found.version}", str(found.version), found.creation_timestamp

        # A local database may be deleted and refilled under the same names; a server's versions stay.
        if wanted.isdigit() and store.startswith("http"):
            return cached_fact(key_of("model version", store, self.uri), look_up)
        return look_up()


def _download(store: str, uri: str, folder: Path) -> None:
    import mlflow

    log.info("downloading %s", uri)
    fail_fast()
    connect(store)
    mlflow.set_tracking_uri(store)
    fetched = Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(folder / "download")))
    for part in list(fetched.iterdir()) if fetched.is_dir() else [fetched]:
        part.rename(folder / part.name)
