"""A script that ViZDoom starts in place of its engine: `doom_engine.py FOLDER ENGINE ARGUMENT...`"""

import ctypes
import itertools
import os
import signal
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    os.setsid()  # Ctrl-C must reach the trainer alone, which finishes its step and saves
    if sys.platform == "linux":  # left alone by a trainer that was killed, the engine would wait for ever
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    command = [
        str(Path(argument).absolute()) if before in ("-iwad", "-file") else argument
        for before, argument in itertools.pairwise(sys.argv[1:])
    ]
    os.chdir(sys.argv[1])  # it writes files wherever it starts
    os.execv(command[0], command)
