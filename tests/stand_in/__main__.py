"""`python tests/stand_in COMMAND...` runs a command on the stand-in."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import __init__ as stand_in

if missing := stand_in.what_is_missing():
    sys.exit(f"The stand-in needs {missing}.")
with tempfile.TemporaryDirectory() as folder:
    stand_in.build(Path(folder))
    sys.exit(subprocess.call(sys.argv[1:], env=os.environ | stand_in.environment(Path(folder))))
