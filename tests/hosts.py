"""Hosts for tests: namespaces with no route out, whose processes all end when the host does."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.makers import wait_until

needs_namespaces = pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="namespaces need root")

SPACES = ["--net", "--mount", "--uts", "--pid"]
# With a token of their own, the tests leave none in the user's home.
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_TOKEN": "for-tests-only", "AWS_EC2_METADATA_DISABLED": "true"}
S3_PORT = 9000
# The first process of a namespace must collect its orphans.
INIT = "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); open(0).read()"


class Host:
    """`hidden` folders are empty here, so nothing in them is shared with other hosts."""

    def __init__(self, name, hidden=()):
        self.name, self.address, self.env, self._started = name, "127.0.0.1", dict(QUIET), []
        command = ["unshare", *SPACES, "--fork", "--kill-child", "--mount-proc", sys.executable, "-ISc", INIT]
        self._keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd="/")
        self._keeper.stdout.readline()
        (self.init,) = psutil.Process(self._keeper.pid).children()
        self.run("hostname", name)
        self.run("ip", "link", "set", "lo", "up")
        assert not self.run("ip", "route").stdout
        # Ray keeps its sockets in the first, and what `address=auto` finds.
        for folder in ("/tmp/ray", "/dev/shm", *hidden):
            Path(folder).mkdir(exist_ok=True)
            self.run("mount", "-t", "tmpfs", "none", folder, cwd="/")
        self.run(
            "sh",
            "-c",
            f"echo 127.0.0.1 localhost {name} > /tmp/ray/hosts; mount --bind /tmp/ray/hosts /etc/hosts",
            cwd="/",
        )

    def link(self, other):
        """A cable between the two."""
        pair = ["eth0", "netns", self.init.pid, "type", "veth", "peer", "name", "eth0", "netns", other.init.pid]
        subprocess.run(["ip", "link", "add", *map(str, pair)], check=True)
        for number, host in enumerate((self, other), start=1):
            host.address = f"10.77.0.{number}"
            host.run("ip", "address", "add", f"{host.address}/24", "dev", "eth0", cwd="/")
            host.run("ip", "link", "set", "eth0", "up", cwd="/")
            # Both ends of the cable vanish with either host, and the other must keep its address.
            host.run("ip", "address", "add", host.address, "dev", "lo", cwd="/")

    def start(self, *command, cwd=None, env=None, **options):
        enter = ["nsenter", "--target", self.init.pid, *SPACES, "env", "--chdir", cwd or Path.cwd()]
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        variables = {**os.environ, "PATH": path, **self.env, **(env or {})}
        self._started.append(subprocess.Popen([*map(str, [*enter, *command])], env=variables, text=True, **options))
        return self._started[-1]

    def run(self, *command, expect=0, **options):
        process = self.start(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
        stdout, stderr = process.communicate(timeout=600)
        assert expect in (None, process.returncode), stdout + stderr
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def pipeline(self, *arguments, **options):
        done = self.run(sys.executable, "-m", "pipeline", *arguments, **options)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def python(self, code, *arguments):
        return self.run(sys.executable, "-c", code, *arguments).stdout

    def start_ray(self, cores, head=None):
        role = [f"--address={head.address}:6379"] if head else ["--head", "--include-dashboard=false"]
        size = [f"--num-cpus={cores}", f"--object-store-memory={300 << 20}"]
        # With Ray's defaults, a lost node is noticed only after half a minute.
        checks = {"period_ms": "500", "timeout_ms": "3000", "failure_threshold": "3"}
        self.env |= {f"RAY_health_check_{name}": value for name, value in checks.items()}
        self.run("ray", "start", *role, *size, f"--node-ip-address={self.address}", "--disable-usage-stats", cwd="/")

    def start_s3(self, bucket):
        keys = {"AWS_ACCESS_KEY_ID": "tests", "AWS_SECRET_ACCESS_KEY": "not-a-real-key", "AWS_REGION": "us-east-1"}
        self.env |= keys | {"AWS_ENDPOINT_URL": f"http://{self.address}:{S3_PORT}"}
        self.start(sys.executable, "-m", "moto.server", "-H", self.address, "-p", S3_PORT, stderr=subprocess.DEVNULL)
        self.wait_for_port(S3_PORT)
        self.python("import sys, boto3; boto3.client('s3').create_bucket(Bucket=sys.argv[1])", bucket)

    def copy(self, source, to):
        """Either may be a URI."""
        self.python("import sys; from pyarrow import fs; fs.copy_files(*sys.argv[1:])", source, to)

    def listening(self):
        """Each socket's address and port."""
        lines = self.run("ss", "-Hltn", cwd="/").stdout.splitlines()
        return [tuple(line.split()[3].rsplit(":", 1)) for line in lines]

    def wait_for_port(self, port):
        wait_until(lambda: time.sleep(0.2) or any(found == str(port) for _, found in self.listening()))

    def processes(self):
        """As this test's own host sees them."""
        ours = Path(f"/proc/{self.init.pid}/ns/pid").readlink()
        found = []
        for process in psutil.process_iter(["cmdline"]):
            try:
                if process != self.init and Path(f"/proc/{process.pid}/ns/pid").readlink() == ours:
                    found.append(process)
            except OSError:
                continue
        return found

    def command(self):
        """The running `pipeline` command, whose forks have its arguments too."""
        alike = [process for process in self.processes() if process.info["cmdline"][1:3] == ["-m", "pipeline"]]
        return min(alike, key=lambda process: len(process.parents()))

    def close(self):
        self._keeper.kill()
        for process in (self._keeper, *self._started):
            process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
