import logging
import signal

import pytest

from beam3r.cli import main


@pytest.fixture
def beam3r(capfd):
    """Runs the command line in this process, and gives what it would exit with: 0, a status, or the error line."""
    log = logging.getLogger("beam3r")
    before = signal.getsignal(signal.SIGTERM), log.handlers, log.propagate

    def call(*arguments):
        with pytest.raises(SystemExit) as caught:
            main([str(argument) for argument in arguments])
        return caught.value.code

    yield call
    handler, log.handlers, log.propagate = before
    signal.signal(signal.SIGTERM, handler)
