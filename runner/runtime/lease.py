"""One pipeline's hold on a runtime."""

import weakref
from concurrent.futures import Future
from pathlib import Path

from runner.delivery.delivery import Delivery
from runner.delivery.pooling import PoolingDelivery
from runner.engine.loop import CLOSED
from runner.errors import EngineError
from runner.options import LoadOptions
from runner.replies import PoolingOutput
from runner.request import PoolingRequest
from runner.runtime.runtime import Runtime
from runner.runtime.sharing import acquire


class Lease:
    """Streams and contexts keep the lease, so the model stays loaded for them until it is closed."""

    def __init__(self, model: str | Path, options: LoadOptions) -> None:
        self.shared, release = acquire(model, options)
        self._release = weakref.finalize(self, release)
        self._deliveries: set[Delivery | PoolingDelivery] = set()

    @property
    def closed(self) -> bool:
        return not self._release.alive

    @property
    def runtime(self) -> Runtime:
        """The runtime, for new work."""
        if self.closed:
            raise EngineError(CLOSED)
        return self.shared

    def submit(self, *deliveries: Delivery) -> None:
        self.runtime.submit(*deliveries)
        self._deliveries.update(deliveries)

    def submit_pooling(self, request: PoolingRequest) -> Future[PoolingOutput]:
        delivery = self.runtime.pooling_delivery(request)
        self._deliveries.add(delivery)
        delivery.future.add_done_callback(lambda _: self.forget(delivery))
        delivery.start()
        return delivery.future

    def forget(self, delivery: Delivery | PoolingDelivery) -> None:
        """Its stream has been closed, or its future is done."""
        self._deliveries.discard(delivery)

    def close(self) -> None:
        """Fail this pipeline's open streams; those of others on the same runtime go on."""
        for delivery in list(self._deliveries):
            delivery.fail(EngineError(CLOSED))
        self._release()
