"""Made version1.safetensors, which every later release must open. Never make that file again.

For a new version of the format: `python -m tests.saving.make_fixture`, and keep the old files.
"""

from pathlib import Path

import jaxkv
from jaxkv.saving.container import VERSION
from tests.saving import scene

if __name__ == "__main__":
    path = Path(__file__).with_name(f"version{VERSION}.safetensors")
    if path.exists():
        raise SystemExit(f"{path} exists, and must stay as it was released")
    jaxkv.save(path, scene.build(), fingerprint=scene.FINGERPRINT)
