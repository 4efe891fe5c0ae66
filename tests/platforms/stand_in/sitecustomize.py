"""Makes each Python on Linux that has this folder on its path act as on the system in STAND_IN.

"macos" and "windows" follow CPython's documentation. "bare" lacks all that Windows lacks, file
locks too, and has nothing that Windows offers instead.
"""

import builtins
import mmap
import os
import select
import signal
import sys
import warnings

SYSTEM = os.environ["STAND_IN"]


def remove(module, *prefixes):
    for name in dir(module):
        if name.startswith(prefixes):
            delattr(module, name)


def as_macos():
    remove(os, "memfd_create", "waitid", "sched_get", "sched_set", "pidfd_open")

    class Darwin:
        platform = "darwin"

        def __getattr__(self, name):
            return getattr(sys, name)

    def importing(name, globals=None, *rest, **keywords):
        is_ours = name == "sys" and (globals or {}).get("__name__", "").startswith("canter.")
        return Darwin() if is_ours else plain_import(name, globals, *rest, **keywords)

    plain_import, builtins.__import__ = builtins.__import__, importing


def without_posix():
    remove(select, "poll", "epoll")
    import subprocess

    import psutil  # noqa: F401, whose code for Linux needs what goes below

    remove(os, "fork", "killpg", "setsid", "memfd_create", "waitid", "sched_")
    remove(signal, "pthread_", "siginterrupt", "alarm", "setitimer", "sigwait")
    remove(signal, "SIGKILL", "SIGUSR", "SIGHUP", "SIGALRM", "SIGCHLD", "SIGPIPE", "SIGSTOP")
    sys.modules["resource"] = None
    kill, rename, open_, start = os.kill, os.rename, os.open, subprocess.Popen.__init__
    parent = os.getppid()

    def starting(self, *args, pass_fds=(), preexec_fn=None, creationflags=0, **keywords):
        assert not pass_fds and not preexec_fn, "not supported on Windows"
        keywords.pop("start_new_session", None)
        start(self, *args, process_group=0 if creationflags else None, **keywords)

    def renaming(source, target):
        if os.path.exists(target):
            raise FileExistsError(17, "Cannot create a file when that file already exists")
        rename(source, target)

    def opening(path, *args, **keywords):
        if os.path.isdir(path) and sys._getframe(1).f_globals["__name__"].startswith("canter."):
            raise PermissionError(13, "Permission denied")
        return open_(path, *args, **keywords)

    subprocess.Popen.__init__, subprocess.Popen.kill = starting, subprocess.Popen.terminate
    os.kill = lambda pid, number: kill(pid, 9 if number else 0)  # TerminateProcess
    os.rename, os.open, os.getppid = renaming, opening, lambda: parent


def with_windows_sockets():
    import socket
    import threading

    def socketpair():
        with socket.create_server(("127.0.0.1", 0)) as server:
            return socket.create_connection(server.getsockname()), server.accept()[0]

    def share(self, pid):
        ticket, copy = b"\0stand-in-" + os.urandom(8).hex().encode(), self.dup()
        (server := socket.socket(socket.AF_UNIX)).bind(ticket)
        server.listen()

        def hand_over():
            with server, copy, server.accept()[0] as taker:
                socket.send_fds(taker, [b"."], [copy.fileno()])

        threading.Thread(target=hand_over, daemon=True).start()
        return ticket

    def fromshare(ticket):
        with socket.socket(socket.AF_UNIX) as giver:
            giver.connect(ticket)
            return socket.socket(fileno=socket.recv_fds(giver, 1, 1)[1][0])

    socket.socketpair, socket.socket.share, socket.fromshare = socketpair, share, fromshare


class NamedMemory(mmap.mmap):
    def __new__(cls, descriptor, size, *args, tagname=None, **keywords):
        if tagname is None:
            return super().__new__(cls, descriptor, size, *args, **keywords)
        with open(os.path.join(os.environ["STAND_IN_MEMORY"], tagname), "a+b") as file:
            if not file.tell():  # the first to open it sets its size
                file.truncate(size)
            return super().__new__(cls, file.fileno(), size)


warnings.filterwarnings("error", category=EncodingWarning, module=r"canter\.")
if SYSTEM == "macos":
    as_macos()
else:
    without_posix()
if SYSTEM == "windows":
    with_windows_sockets()
    mmap.mmap = NamedMemory
    sys.modules["subprocess"].CREATE_NEW_PROCESS_GROUP = 0x200
if SYSTEM == "bare":
    sys.modules["fcntl"] = None
    warnings.filterwarnings("ignore", "only soft file lock")
