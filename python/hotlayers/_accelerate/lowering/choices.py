"""Keeps the rules' answers, as a small call costs less than to ask them."""

from dataclasses import dataclass
from typing import Any, TypeVar

Choice = TypeVar("Choice")
_MOST = 4096
UNSEEN: Any = object()
"""The default of a look-up, where None is a choice too."""


class Choices(dict[object, Choice]):
    """One for each kind of call. Inputs of ever new sizes do not make it grow for ever."""

    def keep(self, key: object, choice: Choice) -> Choice:
        if len(self) >= _MOST:
            self.clear()
        self[key] = choice
        return choice


@dataclass(slots=True)
class _Tally:
    count: int = 0


taken = _Tally()
"""It grows whenever a chain or a batch norm does more than torch's own code would."""
