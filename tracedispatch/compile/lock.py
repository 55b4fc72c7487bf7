"""One compilation at a time."""

import threading

compile_lock = threading.RLock()
