"""What the authors' program computes on small inputs."""

import json
from pathlib import Path

VALUES = json.loads(Path(__file__).with_name("authors_values.json").read_text())
