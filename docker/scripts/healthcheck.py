"""The image's HEALTHCHECK: succeeds while the worker is ready, even when it is full."""

import os
import sys
from http.client import HTTPConnection

connection = HTTPConnection("127.0.0.1", int(os.environ["PORT"]), timeout=4)
try:
    connection.request("GET", "/ready")
    status = connection.getresponse().status
except OSError as error:
    sys.exit(f"no answer from the worker: {error}")
if status != 200:
    sys.exit(f"/ready answered {status}")
