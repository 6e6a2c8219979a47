"""Counts round trips to PostgreSQL, by relaying its connections."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager, suppress

from sqlalchemy import make_url


@asynccontextmanager
async def counting_relay(url):
    """Give a URL for the same database, and a counter whose "trips" rises each time a client speaks anew."""
    target, counter = make_url(url), Counter()

    async def relay(from_client, to_client):
        from_server, to_server = await asyncio.open_connection(target.host, target.port or 5432)
        last_speaker = None

        async def copy(reader, writer):
            nonlocal last_speaker
            with suppress(ConnectionError):
                while data := await reader.read(65536):
                    counter["trips"] += reader is from_client and last_speaker is not from_client
                    last_speaker = reader
                    writer.write(data)
            writer.close()

        await asyncio.gather(copy(from_client, to_server), copy(from_server, to_client))

    server = await asyncio.start_server(relay, "127.0.0.1", 0)
    try:
        relayed = target.set(host="127.0.0.1", port=server.sockets[0].getsockname()[1])
        yield relayed.render_as_string(hide_password=False), counter
    finally:
        server.close()
