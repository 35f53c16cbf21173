"""Made the files of version 2 and later from the hybrid scene. Version 1 has the first scene.

Every later release must open them, so never make them again.

For a new version of the format: `python -m tests.saving.make_fixture`, and keep the old files.
"""

from pathlib import Path

import jaxkv
from jaxkv.saving.container import VERSION
from tests.saving import hybrid_scene, scene

if __name__ == "__main__":
    path = Path(__file__).with_name(f"version{VERSION}.safetensors")
    if path.exists():
        raise SystemExit(f"{path} exists, and must stay as it was released")
    jaxkv.save(path, hybrid_scene.build(), fingerprint=scene.FINGERPRINT)
