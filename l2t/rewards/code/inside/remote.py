"""Lets assert statements use a program that runs in another sandbox.

Plain data crosses as a copy, so the tests compare it with Python's own `==`. Any other object stays where it is,
behind a `Remote` that equals no plain value and is never shown what it is compared with.
"""

import builtins
import json
import operator
from collections import deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

from .program import describe

TESTS_MODULE = "tests"
Operations = dict[str, Callable[..., Any]]

_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque, bytes, bytearray)}
_NUMBERS: dict[str, Any] = {kind.__name__: kind for kind in (complex, Decimal, Fraction)}
_TYPES = {kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, list, tuple, set, dict)}


def _call(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, tuple[Any, ...]]:
    return function(*arguments, **keywords), arguments


def _public(operation: Callable[..., Any]) -> Callable[..., Any]:
    """Only the fields of the tests' own classes, such as a tree node: a function or a generator leads to the tests."""

    def checked(target: Any, name: str, *value: Any) -> Any:
        if type(target).__module__ != TESTS_MODULE or name.startswith("_"):
            raise AttributeError(name)
        return operation(target, name, *value)

    return checked


_SHARED: Operations = {"call": _call, "iter": iter, "next": next, "len": len, "bool": bool, "eq": operator.eq}
OPERATIONS: Operations = dict(_SHARED, getattr=getattr, setattr=setattr, getitem=operator.getitem, str=str)
TEST_OPERATIONS: Operations = dict(_SHARED, getattr=_public(getattr), setattr=_public(setattr))


class LinkBroken(BaseException):
    """The other side has gone, or sent nonsense."""


class Peer:
    """One end of the link. While it waits for a reply it answers requests, so tests can pass callbacks."""

    def __init__(self, link: int, operations: Operations) -> None:
        self._reader, self._writer = open(link, "rb"), open(link, "wb", closefd=False)  # noqa: SIM115
        self._operations = operations
        self._ours: dict[int, Any] = {}
        self._theirs: dict[int, Remote] = {}
        self.broken = False
        self.last_call: tuple[tuple[Any, ...], Any] | None = None  # arguments and result

    def request(self, operation: str, *arguments: Any) -> Any:
        self._send(operation, arguments)
        return self.listen()

    def listen(self) -> Any:
        while True:
            kind, values = self._receive()
            if kind == "return":
                return values[0]
            if kind == "raise":
                raise _rebuild(*values)
            try:
                self._send("return", (self._operations[kind](*values),))
            except Exception as error:
                name = next(base.__name__ for base in type(error).__mro__ if base.__module__ == "builtins")
                self._send("raise", (name, str(error), describe(error)))

    def _send(self, kind: str, values: tuple[Any, ...]) -> None:
        line = json.dumps([kind, self._encode(values)]).encode() + b"\n"
        try:
            self._writer.write(line)
            self._writer.flush()
        except OSError as error:
            self.broken = True
            raise LinkBroken from error

    def _receive(self) -> tuple[str, tuple[Any, ...]]:
        try:
            kind, values = json.loads(self._reader.readline())
            return kind, tuple(self._decode(values))
        except Exception as error:
            self.broken = True
            raise LinkBroken from error

    def _encode(self, value: Any) -> Any:
        if isinstance(value, Remote):
            return ["yours", value._handle]
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            value = value.tolist()
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, dict):
            return ["dict", [[self._encode(key), self._encode(item)] for key, item in value.items()]]
        for name, kind in _CONTAINERS.items():
            if isinstance(value, kind):
                return [name, [self._encode(item) for item in value]]
        if type(value) in _NUMBERS.values():
            return [type(value).__name__, str(value)]
        if isinstance(value, type) and value in _TYPES.values():
            return ["type", value.__name__]
        self._ours[id(value)] = value
        return ["mine", id(value)]

    def _decode(self, data: Any) -> Any:
        if not isinstance(data, list):
            return data
        tag, content = data
        if tag in _CONTAINERS:
            return _CONTAINERS[tag](map(self._decode, content))
        if tag in _NUMBERS:
            return _NUMBERS[tag](content)
        if tag == "dict":
            return {self._decode(key): self._decode(item) for key, item in content}
        if tag == "type":
            return _TYPES[content]
        return self._ours[content] if tag == "yours" else self._theirs.setdefault(content, Remote(self, content))


def _rebuild(name: str, message: str, description: str) -> Exception:
    """The other side's exception as its nearest built-in class, which a test can catch."""
    kind: Any = getattr(builtins, name)
    error: Any = kind.__new__(kind) if issubclass(kind, Exception) else RuntimeError()
    error.args, error.description = (message,), description
    return error


def _forward(operation: str) -> Callable[..., Any]:
    return lambda self, *arguments: self._peer.request(operation, self, *arguments)


class Remote:
    """An object of the other side."""

    _peer: Peer
    _handle: int

    def __init__(self, peer: Peer, handle: int) -> None:
        vars(self).update(_peer=peer, _handle=handle)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result, afterwards = self._peer.request("call", self, arguments, keywords)
        for ours, theirs in zip(arguments, afterwards, strict=True):  # a function may work in place
            if isinstance(ours, list) and ours != theirs:
                ours[:] = theirs
            elif isinstance(ours, dict | set) and ours != theirs:
                ours.clear()
                ours.update(theirs)
        self._peer.last_call = arguments, result
        return result

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Remote) and self._peer.request("eq", self, other)

    def __repr__(self) -> str:
        return "<object>"

    __hash__ = object.__hash__
    __getattr__, __setattr__, __getitem__ = _forward("getattr"), _forward("setattr"), _forward("getitem")
    __iter__, __next__, __len__ = _forward("iter"), _forward("next"), _forward("len")
    __bool__, __str__ = _forward("bool"), _forward("str")
