"""The gate: CAPACITY numbered places, one for each sequence in flight. A place's number is its slot id."""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from app.http.errors import ApiError


class NoRoomError(Exception):
    """A request cannot be admitted now, but could be later. `reason` labels its refusal in the metrics."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


@dataclass
class Place:
    id: int
    busy: bool = False
    task: int = -1  # the serial number of the sequence that its slot holds; -1 when empty


class Permit:
    """Places that one request holds until the first `release()`, or the end of its `with` block."""

    def __init__(self, places: list[Place], on_release: Callable[[], None]) -> None:
        self.places = places
        self._on_release = on_release
        for place in places:
            place.busy = True

    def release(self) -> None:
        if not self.places:
            return
        for place in self.places:
            place.busy = False
        self.places = []
        self._on_release()

    def __enter__(self) -> "Permit":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Gate:
    """Used only on the event loop, so it needs no lock."""

    def __init__(self, capacity: int, on_release: Callable[[], None] = lambda: None) -> None:
        self.capacity = capacity
        self.places = [Place(number) for number in range(capacity)]
        self._on_release = on_release
        self._tasks = itertools.count()

    @property
    def in_flight(self) -> int:
        return sum(place.busy for place in self.places)

    @property
    def free(self) -> int:
        return self.capacity - self.in_flight

    def check(self, count: int, slot_id: int | None) -> None:
        """Reject a request that even an empty gate could not admit."""
        if count > self.capacity:
            asked = f"{count} completions (n for each prompt)"
            message = f"{asked} exceed this worker's CAPACITY of {self.capacity}; ask for fewer"
            raise ApiError(400, message, field="n")
        if slot_id is not None and not 0 <= slot_id < self.capacity:
            message = f"id_slot must be from 0 to {self.capacity - 1}, not {slot_id!s:.40}"
            raise ApiError(400, message, field="id_slot")

    def take(self, count: int, slot_id: int | None = None) -> Permit:
        """Take `count` places, or raise `NoRoomError` and take none. The first is `slot_id`, if given."""
        named = []
        if slot_id is not None:
            if self.places[slot_id].busy:
                raise NoRoomError("slot", f"slot {slot_id} is busy")
            named.append(self.places[slot_id])
        others = [place for place in self.places if not place.busy and place.id != slot_id]
        if len(named) + len(others) < count:
            detail = f"{self.in_flight} of {self.capacity} places are taken and this request needs {count}"
            raise NoRoomError("capacity", detail)
        # Empty slots go first, then the least recently filled, so a restored one lasts as long as it can.
        oldest = heapq.nsmallest(count - len(named), others, key=lambda place: place.task)
        return Permit(named + oldest, self._on_release)

    def mark_filled(self, place: Place) -> None:
        place.task = next(self._tasks)

    def mark_empty(self, place: Place) -> None:
        place.task = -1
