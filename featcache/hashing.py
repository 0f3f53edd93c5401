"""The hash in the names of caches, runs and jobs."""

import hashlib
import json


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
