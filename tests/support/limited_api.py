"""A real Prefect server that takes only so many requests in each window, as Prefect Cloud does.

Usage: limited_api.py PORT REQUESTS SECONDS JOURNAL. The journal gets a line of JSON for each request.
"""

import collections
import json
import math
import sys
import time

import uvicorn
from prefect.server.api.server import create_app
from starlette.responses import Response

port, most, window, journal = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), sys.argv[4]
prefect, taken = create_app(), collections.deque()


async def app(scope, receive, send):
    if scope["type"] != "http" or b"prefect" not in dict(scope["headers"]).get(b"user-agent", b""):
        return await prefect(scope, receive, send)  # The test's own requests do not count.
    now = time.time()
    while taken and taken[0] < now - window:
        taken.popleft()
    wait = math.ceil(taken[0] + window - now) if len(taken) >= most else 0
    with open(journal, "a") as file:
        print(json.dumps({"time": now, "path": scope["path"], "retry_after": wait}), file=file)
    if not wait:
        taken.append(now)
    await (Response(status_code=429, headers={"Retry-After": str(wait)}) if wait else prefect)(scope, receive, send)


uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")
