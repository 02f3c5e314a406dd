"""A script that ViZDoom starts in place of its engine: `doom_engine.py FOLDER ENGINE ARGUMENT...`"""

import ctypes
import itertools
import os
import signal
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    # Start a new session, so that Ctrl-C does not reach the engine. The trainer can then finish its step and
    # save.
    os.setsid()
    if sys.platform == "linux":  # end the engine if the trainer is killed, or it would wait for ever
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    command = [
        str(Path(argument).absolute()) if before in ("-iwad", "-file") else argument
        for before, argument in itertools.pairwise(sys.argv[1:])
    ]
    os.chdir(sys.argv[1])  # the engine writes files into its working directory
    os.execv(command[0], command)
