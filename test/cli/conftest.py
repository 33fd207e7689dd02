import pytest

from beam3r.cli import main


@pytest.fixture
def beam3r(capfd):
    """Runs the command line in this process, and gives what it would exit with: 0, a status, or the error line."""

    def call(*arguments):
        with pytest.raises(SystemExit) as caught:
            main([str(argument) for argument in arguments])
        return caught.value.code

    return call
