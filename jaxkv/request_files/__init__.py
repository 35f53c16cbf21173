"""The reader of requests, one on each line of a file, for `generate --file` and `replay`."""

from jaxkv.request_files.reader import FORMATS, read_requests, scan_requests
from jaxkv.request_files.request import BadLine, Defaults, Hashes, RequestLine

__all__ = [
    "FORMATS",
    "BadLine",
    "Defaults",
    "Hashes",
    "RequestLine",
    "read_requests",
    "scan_requests",
]
