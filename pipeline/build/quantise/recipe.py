"""The ways in which a graph can be brought to int8."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Int8Recipe:
    #: One of static, backbone (static, for the convolutions alone), dynamic, per_token (dynamic, with a scale for
    #: each token), or weights (the engine quantises the activations itself).
    kind: str
    reduced_range: bool

    @property
    def levels(self) -> int:
        return 64 if self.reduced_range else 127

    @property
    def is_calibrated(self) -> bool:
        return self.kind in ("static", "backbone")

    @property
    def adjustment(self) -> str:
        """What wins accuracy back at nearly the same speed. Smoothing gains convolutions next to nothing."""
        return "bias correction" if self.is_calibrated else "smoothing"
