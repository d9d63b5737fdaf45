"""A temporary PostgreSQL server on the loopback interface."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path


def find_binary_directory():
    """Return the directory of the server's programs, or None. Debian keeps them off PATH."""
    candidates = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))]
    return next((Path(path).resolve().parent for path in candidates if path), None)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def start_server(binary_directory):
    """Yield the connection parameters of a new server, and delete the server afterwards."""
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # PostgreSQL does not run as root
    user, password, port = "nobody" if is_root else None, secrets.token_hex(), find_free_port()
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "password").write_text(password)
        if is_root:
            for path in directory, Path(directory, "password"):
                shutil.chown(path, user)

        def run_program(name, *arguments):
            command = [binary_directory / name, "--pgdata=data", *arguments]
            subprocess.run(command, cwd=directory, user=user, check=True, stdout=subprocess.DEVNULL)

        authentication = "--username=test", "--pwfile=password", "--auth=scram-sha-256"
        run_program("initdb", *authentication, "--encoding=UTF8", "--no-locale", "--no-sync")
        with Path(directory, "data", "postgresql.conf").open("a") as configuration:
            configuration.write(
                f"listen_addresses = '127.0.0.1'\nport = {port}\nunix_socket_directories = ''\n"
                "fsync = off\njit = off\ntimezone = 'Asia/Seoul'\n"
            )
        run_program("pg_ctl", "start", "--wait", "--log=log")
        try:
            yield {"host": "127.0.0.1", "port": port, "user": "test", "password": password}
        finally:
            run_program("pg_ctl", "stop", "--wait", "--mode=immediate")
