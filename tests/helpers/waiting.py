"""For what another thread, or the driver, does a little later."""

import time

PATIENCE = 60  # seconds, after which a wait counts as a hang


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"it did not happen within {seconds} seconds"
        time.sleep(0.002)
