"""Runs a script while BEAM3R is denied what Windows or macOS lack: python without_linux.py SCRIPT

Libraries keep those modules and attributes, since they ask which system this is and are told that it is Linux.
"""

import builtins
import os
import runpy
import signal
import sys
import warnings
from contextlib import suppress

MODULES = "resource", "fcntl", "pwd", "grp", "termios", "pty"
ATTRIBUTES = {
    os: "sched_getaffinity register_at_fork fork killpg setsid getuid geteuid pread pwrite fdatasync posix_fadvise",
    signal: "SIGHUP SIGPIPE SIGQUIT SIGUSR1 SIGALRM pthread_sigmask",
}
real_import = builtins.__import__


def is_ours(module_names):
    return (module_names or {}).get("__name__", "").startswith("beam3r")


def import_without_linux(name, globals=None, *others, **options):
    if name in MODULES and is_ours(globals):
        raise ModuleNotFoundError(f"No module named {name!r}")
    return real_import(name, globals, *others, **options)


def withhold(module, names):
    withheld = {name: vars(module).pop(name) for name in names if name in vars(module)}

    def lend(name):
        if name not in withheld or is_ours(sys._getframe(1).f_globals):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return withheld[name]

    module.__getattr__ = lend


def is_open(path):
    with suppress(OSError):
        status = os.lstat(path)
        for descriptor in range(256):
            with suppress(OSError):
                if os.path.samestat(os.fstat(descriptor), status):
                    return True
    return False


def audit(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
        raise FileNotFoundError(2, "No such file or directory", arguments[0])
    for path in arguments[: {"os.rename": 2, "os.remove": 1}.get(event, 0)]:
        if is_open(path):
            os.write(2, f"{event} of the open file {path}\n".encode())  # a clean-up may swallow the error
            raise PermissionError(13, "The file is being used by another process", path)


for module, names in ATTRIBUTES.items():
    withhold(module, names.split())
builtins.__import__ = import_without_linux
sys.addaudithook(audit)
warnings.filterwarnings("ignore", category=EncodingWarning)
warnings.filterwarnings("error", category=EncodingWarning, module="beam3r")
runpy.run_path(sys.argv[1], run_name="__main__")
