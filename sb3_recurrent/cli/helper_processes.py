"""Starting the helpers of `multiprocessing` away from the working folder, which may be a stranger's run.

Each is a new Python, and would import from that folder first. `PYTHONSAFEPATH` prevents this too, but it would pass on to any
script that an environment starts, which could then not import its neighbours.
"""

import os
import sys
from collections.abc import Callable


def start_elsewhere(ensure_running: Callable[[], None]) -> None:
    """Start the resource tracker or the fork server. What the server forks still gets the command's folder and `sys.path`."""
    if sys.platform != "win32":  # Windows has neither.
        working_folder = os.getcwd()
        os.chdir(os.path.dirname(os.__file__))
        try:
            ensure_running()
        finally:
            os.chdir(working_folder)
