"""Keeps a forked worker from searching all that it inherits for garbage, which copies every page.

Python runs this file first when its folder is on PYTHONPATH, where test_benchmarks.py puts it. A
real benchmark does without, since its workers are to collect garbage as an application does.
"""

import gc
import os

os.register_at_fork(before=gc.freeze)
