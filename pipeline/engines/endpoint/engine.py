"""A server as an engine. It takes raw rows, and says nothing of the hardware or the precision behind it."""

from pipeline.devices.device import Device
from pipeline.engines.base import UNKNOWN, Engine, Session, Target
from pipeline.engines.endpoint.options import Options
from pipeline.errors import UnsupportedError
from pipeline.models.model import Model


class EndpointEngine(Engine):
    name = "endpoint"
    formats = ()
    is_remote = True
    incidental_options = ("key_env", "connect_timeout_s", "timeout_s", "retries")

    @property
    def server(self) -> Options:
        return Options.parse({key: value for key, value in self.options.items() if key != "revision"})

    def check_options(self) -> None:
        super().check_options()
        _ = self.server

    def open(self, model: Model, target: Target) -> Session:
        raise UnsupportedError("endpoint sends rows to a server, and opens no model. Use another engine.")

    def probe(self, device: Device) -> str:
        return UNKNOWN
