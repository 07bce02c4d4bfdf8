import os
from pathlib import Path

import pytest

# Set before JAX or TensorFlow loads, and inherited by the commands that tests start.
os.environ.update(NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1", TF_CPP_MIN_LOG_LEVEL="2", WANDB_MODE="offline")
os.environ.update(JAX_NUM_CPU_DEVICES="8")

SHARED = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED.is_dir():
        pytest.skip("needs the corpus and task data in ../shared/data")
    return SHARED
