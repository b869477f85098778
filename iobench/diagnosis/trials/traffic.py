"""Counting what libraries ask of a bucket. fsspec's drivers for S3, Google, Azure and the web use aiohttp."""

import functools
from typing import Any

from iobench.storage.remote.exchange import TRAFFIC


@functools.cache
def count_drivers_requests() -> None:
    """For the trial process alone, as it lasts."""
    import aiohttp

    session: Any = aiohttp.ClientSession
    request = session._request

    async def counted(self: Any, method: str, *arguments: Any, **options: Any) -> Any:
        TRAFFIC.requests += 1
        response = await request(self, method, *arguments, **options)
        if method.upper() == "GET":
            TRAFFIC.size_bytes += response.content_length or 0
        return response

    session._request = counted
