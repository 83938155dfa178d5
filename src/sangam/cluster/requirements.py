"""What a worker must have in common with the first one, and the limits that hold on all of them."""

import logging

from sangam.cluster.messages import Ready
from sangam.core.settings import Settings

logger = logging.getLogger(__name__)


class Requirements:
    def __init__(self, settings: Settings, max_length: int) -> None:
        self.first: Ready | None = None
        self.max_length = self.guided_length = max_length
        self._settings, self._own_length = settings, max_length

    @property
    def samplers(self) -> tuple[str, ...] | None:
        """The names in --sampler-file. None until a worker has run it."""
        if self.first is not None:
            return self.first.samplers
        return None if self._settings.sampler_file else ()

    def unmet_by(self, ready: Ready, serving: bool, keeps_weights: bool) -> str | None:
        """Why a worker may not join. Its weights do not matter unless it `keeps_weights` that it loaded."""
        first = self.first or ready
        if ready.dtype != first.dtype:
            return f"its dtype is {ready.dtype}, and the server's is {first.dtype}"
        if self._settings.deterministic and ready.arithmetic != first.arithmetic:
            return f"it has {ready.arithmetic}, and --deterministic needs the server's: {first.arithmetic}"
        if ready.fingerprint != first.fingerprint and keeps_weights:
            return f"its model's weights or config differ from those of the server's {self._settings.model}"
        if ready.samplers != first.samplers:
            return "--sampler-file defines other samplers there than on the server's first worker"
        # Any accepted request must fit any worker, or it could block the queue for ever.
        if serving and ready.capacity.max_length < self.max_length:
            return (
                f"its KV pool holds {ready.capacity.max_length} tokens; a request may have {self.max_length}"
            )
        return None

    def include(self, ready: Ready) -> None:
        self.first = self.first or ready
        self.max_length = min(self.max_length, ready.capacity.max_length)
        self.guided_length = min(self.guided_length, ready.capacity.guided_length)

    def warn_if_shortened(self) -> None:
        if self.max_length < self._own_length:
            short = f"memory is short of the model's {self._own_length}"
            cause = "--kv-cache-tokens" if self._settings.kv_cache_tokens else short
            logger.warning("The KV pool limits a request to %d tokens (%s)", self.max_length, cause)
