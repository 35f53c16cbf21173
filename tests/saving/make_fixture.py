"""Made the files: version 1 from `scene`, 2 and 3 from `hybrid_scene`, 4 from `full_scene`.

Every later release must open them, so never make them again.

For a new version of the format: `python -m tests.saving.make_fixture`, and keep the old files.
"""

from pathlib import Path

import jaxkv
from jaxkv.saving.container import VERSION
from tests.saving import full_scene, scene

if __name__ == "__main__":
    path = Path(__file__).with_name(f"version{VERSION}.safetensors")
    if path.exists():
        raise SystemExit(f"{path} exists, and must stay as it was released")
    jaxkv.save(path, full_scene.build(), fingerprint=scene.FINGERPRINT)
