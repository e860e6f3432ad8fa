"""Bounds the memory of large bodies, from their first byte until their replies end, however many arrive."""

from app.http.errors import RefusedError
from app.http.record import RequestRecord
from app.settings import Settings


class ImageBudget:
    """Counts what each body has beyond its limit for text. Used only on the event loop.

    Bytes count as they arrive, so to announce a large body takes nothing from others.
    """

    def __init__(self, settings: Settings) -> None:
        self._limit = max(settings.max_held_image_bytes, settings.max_image_bytes)
        self._overload_status = settings.overload_status
        self.held_bytes = 0

    def hold(self, record: RequestRecord, size: int) -> None:
        """Raise a request's share to `size` bytes, or refuse it."""
        held_by_others = self.held_bytes - record.image_bytes
        if held_by_others + size > self._limit:
            self.release(record)
            detail = f"requests' images would exceed MAX_HELD_IMAGE_BYTES ({self._limit:,})"
            raise RefusedError(self._overload_status, "queue", detail)
        self.held_bytes = held_by_others + size
        record.image_bytes = size

    def release(self, record: RequestRecord) -> None:
        self.held_bytes -= record.image_bytes
        record.image_bytes = 0
