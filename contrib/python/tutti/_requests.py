"""Waiting for several requests."""

from collections.abc import Iterable
from typing import TypeVar

from tutti._C import Request
from tutti._errors import Error

Result = TypeVar("Result")


def wait_all(requests: Iterable[Request[Result]]) -> list[Result]:
    """Returns their results. The first error is raised only when all of them have ended."""
    results = []
    errors = []
    for request in list(requests):
        try:
            results.append(request.wait())
        except Error as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return results
