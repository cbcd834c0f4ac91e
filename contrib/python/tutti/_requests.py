"""Waiting for several requests."""

from collections.abc import Iterable
from typing import TypeVar

from tutti._C import Request

Result = TypeVar("Result")


def has_failed(request: Request[object]) -> bool:
    try:
        request.test()
    except Exception:
        return True
    return False


def wait_all(requests: Iterable[Request[Result]]) -> list[Result]:
    """Returns their results. The first error is raised only when all of them have ended.

    What a signal handler raises is no request's error, and comes at once.
    """
    results = []
    errors = []
    for request in list(requests):
        try:
            results.append(request.wait())
        except Exception as error:
            if not has_failed(request):
                raise
            errors.append(error)
    if errors:
        raise errors[0]
    return results
