"""What the runs of one command share, so that resolving many costs little more than one."""

import logging
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

Value = TypeVar("Value")

log = logging.getLogger(__name__)


class Memo:
    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key not in self._values:
            self._values[key] = make()
        return cast(Value, self._values[key])

    def warn(self, message: str) -> None:
        self.once(message, lambda: log.warning(message))

    def say(self, message: str) -> None:
        self.once(message, lambda: log.info(message))
