"""These tests run only within cluster.sh, so that they never reach another Slurm."""

import os

collect_ignore_glob = [] if "WEFT_TEST_SLURM" in os.environ else ["*_test.py"]
