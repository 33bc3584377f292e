"""Chooses the client for a target."""

import contextlib
import resource

from moeserve_loadtest.clients.base import Client
from moeserve_loadtest.clients.http import HttpClient
from moeserve_loadtest.settings import Endpoint

MOST_OPEN_FILES = (1 << 20, 1 << 16, 10_240)  # macOS reports no hard limit, yet refuses the larger ones


def connect(target: Endpoint) -> Client:
    _allow_many_sockets()
    if target.grpc:
        from moeserve_loadtest.clients.grpc import GrpcClient  # slow to import

        return GrpcClient(target)
    return HttpClient(target)


def _allow_many_sockets() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in MOST_OPEN_FILES:
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(limit, soft), hard))
            return
