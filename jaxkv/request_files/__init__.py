"""The reader of requests, one on each line of a file, for `generate --file` and `replay`."""

from jaxkv.request_files.reader import FORMATS, read_requests
from jaxkv.request_files.request import Defaults, FinalTurn, Hashes, Request

__all__ = ["FORMATS", "Defaults", "FinalTurn", "Hashes", "Request", "read_requests"]
