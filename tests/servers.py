"""Real servers for the tests, on loopback. Each is ended by its own process ids."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import boto3
import psutil
import yaml
from botocore.config import Config

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_for(condition, seconds=240, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain"
        time.sleep(pause)
    return result


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def family(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    return []


def end(process):
    for member in family(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def listening_hosts(process):
    hosts = set()
    for member in family(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            hosts |= {c.laddr.ip.removeprefix("::ffff:") for c in member.net_connections() if c.status == "LISTEN"}
    return hosts


def halu(*arguments, **options):
    """The command line, in a process of its own."""
    return subprocess.run([BIN / "halu", *map(str, arguments)], capture_output=True, text=True, check=False, **options)


@contextlib.contextmanager
def mock_server(respond):
    """Yield the URL of a server on which `respond(method, path, headers, body)` gives status, headers and body."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = respond(self.command, self.path, self.headers, sent)
            self.send_response_only(status)
            for name, value in (headers | {"Content-Length": len(body), "Connection": "close"}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Seaweed:
    def __init__(self, folder):
        self.folder, self.ports = folder, free_ports(8)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports[0]}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self):
        names = [f"{part}.port{kind}" for kind in ("", ".grpc") for part in ("s3", "master", "volume", "filer")]
        options = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none -s3 -s3.port.iceberg=0"
        options += " -master.volumeSizeLimitMB=64 -volume.max=100"
        ports = [f"-{name}={port}" for name, port in zip(names, self.ports, strict=True)]
        self.process = subprocess.Popen(
            ["weed", "server", f"-dir={self.folder}", *options.split(), *ports],
            env=os.environ | self.environment,
            cwd=self.folder,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_for(lambda: listens(self.ports[0]))

    def make_bucket(self, name):
        boto3.client("s3", config=Config(retries={"max_attempts": 10})).create_bucket(Bucket=name)


class Head:
    """A Ray head as `cluster.yaml` starts it: in the project's folder, with the cluster file in its home."""

    def __init__(self, *options, autoscaling=None, **environment):
        # Short, since socket paths lie under it.
        self.home = Path(tempfile.mkdtemp(prefix="ray"))
        (self.home / "ray_bootstrap_config.yaml").write_text(yaml.safe_dump(autoscaling or {}))
        # The fake node provider joins its nodes to the default port.
        port, dashboard, agent, client = free_ports(4)
        self.address, self.dashboard = (
            f"127.0.0.1:{6379 if autoscaling else port}",
            f"http://127.0.0.1:{dashboard}",
        )
        self.environment = os.environ | {
            "HOME": str(self.home),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "GLOO_SOCKET_IFNAME": "lo",
            **environment,
        }
        options = [*options, f"--port={self.address.partition(':')[2]}", f"--temp-dir={self.home}"]
        options += [f"--dashboard-port={dashboard}", f"--dashboard-agent-listen-port={agent}"]
        options += [
            f"--ray-client-server-port={client}",
            "--dashboard-host=127.0.0.1",
            "--disable-usage-stats",
        ]
        options += [f"--autoscaling-config={self.home / 'ray_bootstrap_config.yaml'}"] * bool(autoscaling)
        self.processes = []
        self._start("--head", *options)

    def add_node(self, *options):
        return self._start(f"--address={self.address}", "--dashboard-agent-listen-port=0", *options)

    def drive(self, *arguments):
        """`halu run` as a driver on this cluster."""
        environment = self.environment | {"RAY_ADDRESS": self.address}
        log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        driver = subprocess.Popen([BIN / "halu", *map(str, arguments)], env=environment, stdout=log, stderr=log)
        driver.log = log
        self.processes.append(driver)
        return driver

    def running(self, suits):
        found = []
        for member in (member for process in self.processes for member in family(process)):
            with contextlib.suppress(psutil.Error):
                found += [member] * suits(" ".join(member.cmdline()))
        return found

    def close(self):
        for process in reversed(self.processes):
            end(process)
        shutil.rmtree(self.home, ignore_errors=True)

    def _start(self, *options):
        log = self.home / f"node-{len(self.processes)}.log"
        command = [
            BIN / "ray",
            "start",
            "--block",
            "--node-ip-address=127.0.0.1",
            "--object-store-memory=200000000",
        ]
        with log.open("w") as file:
            environment = self.environment | {"PYTHONUNBUFFERED": "1"}
            node = subprocess.Popen([*command, *options], env=environment, cwd=ROOT, stdout=file, stderr=file)
        self.processes.append(node)
        wait_for(lambda: "--block" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node


def finishes(driver, status=0):
    """Wait for a driver, and return what it printed."""
    driver.wait(600)
    driver.log.seek(0)
    printed = driver.log.read()
    assert driver.returncode == status, printed
    return printed
