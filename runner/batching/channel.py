"""The one thing that both halves of a request hold: a queue of messages in each direction."""

import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from runner.batching.messages import Failed, FromEngine, GrammarMask
from runner.errors import GenerationError


class Channel:
    """Posting a message wakes nobody, so the engine chooses when a request's thread competes with it.

    `receiver` runs on a thread of its own, from the first `wake` or `start_thread`: a request that only
    waits in a long queue needs none. Without a receiver, the caller receives on its own thread.
    """

    def __init__(self, receiver: Callable[[], None] | None = None) -> None:
        self.masks: SimpleQueue[GrammarMask] = SimpleQueue()
        self.closed = False
        self._messages: deque[FromEngine] = deque()
        self._wakes: SimpleQueue[None] = SimpleQueue()
        self._unstarted = receiver
        self._starting = threading.Lock()

    def post(self, message: FromEngine) -> None:
        self._messages.append(message)

    def wake(self) -> None:
        self._wakes.put(None)
        self.start_thread()  # If that fails, the stream's next read tries again and reports it.

    def fail(self, error: GenerationError) -> None:
        """End the request, from any thread. The messages that were posted before still come first."""
        self._messages.append(Failed(error))
        self._wakes.put(None)

    def receive(self) -> list[FromEngine]:
        """Wait to be woken, and take all the messages, of which there may be none."""
        self._wakes.get()
        return [self._messages.popleft() for _ in range(len(self._messages))]

    def start_thread(self) -> bool:
        """Start the receiver, unless that has been done. False if the system has no thread to give."""
        if self._unstarted is None:
            return True
        with self._starting:
            receiver = self._unstarted
            if receiver is not None:
                try:
                    threading.Thread(target=receiver, name="llm-request", daemon=True).start()
                except RuntimeError:
                    return False
                self._unstarted = None
        return True

    def close(self) -> None:
        """Wake the receiver for the last time. Takes no lock, so a finaliser may call it."""
        self.closed = True
        self._unstarted = None
        self._wakes.put(None)
