"""The `dccl` command where it is not installed. Its peak memory goes to the file named first."""

import json
import sys
from pathlib import Path

from benchmarks.figures import gpu_memory, peak_memory
from cli.main import main

if __name__ == "__main__":
    try:
        main(sys.argv[2:])
    finally:
        Path(sys.argv[1]).write_text(json.dumps({"peak_host_bytes": peak_memory(), **gpu_memory()}))
