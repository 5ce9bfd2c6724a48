"""A temporary RabbitMQ broker."""

import secrets
import signal
import subprocess
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from harness.ports import LOOPBACK, find_free_port
from harness.programs import find_program
from harness.server import Command, Server

USER, PASSWORD = "tester", "throwaway-secret"
INSTALL_HINT = "`apt install rabbitmq-server` or `brew install rabbitmq`"
# Debian's PATH has a wrapper that switches user and uses the system's directories.
DEBIAN_SERVER = Path("/usr/lib/rabbitmq/bin/rabbitmq-server")

# By default Erlang starts an epmd that outlives it. This shell starts and stops both.
SHELL = """
trap 'kill -KILL 0' EXIT USR1
trap 'kill $broker; wait $broker' TERM
"$1" &
"$2" & broker=$!
wait $broker
"""
ERLANG_FLAGS = (
    "-noinput -kernel inet_dist_use_interface {127,0,0,1} "
    # Its schedulers would otherwise spin, on cores that its clients need.
    "+sbwt none +sbwtdcpu none +sbwtdio none"
)


class Membership(NamedTuple):
    """A node's name, and the cookie and the epmd port that it shares with its cluster."""

    node_name: str
    cookie: str
    epmd_port: int


class RabbitMQ(Server):
    """`settings` are as in rabbitmq.conf. With `tls`, it has a second port, for `tls_url`."""

    # Not SIGQUIT, which a shell cannot trap if its owner was started in the background.
    abort_signal = signal.SIGUSR1

    def __init__(
        self,
        settings: Mapping[str, object] | None = None,
        *,
        tls: bool = False,
        membership: Membership | None = None,
    ) -> None:
        self._settings = dict(settings or {})
        self._tls = tls
        self._node_name, self._cookie, self._epmd_port = membership or Membership(
            f"scratch{secrets.token_hex(4)}@localhost", secrets.token_hex(), find_free_port()
        )

    def url(self, host: str = "") -> str:
        """Return the AMQP URL of the virtual host `host`."""
        return f"amqp://{USER}:{PASSWORD}@{LOOPBACK}:{self.port}/{host}"

    def tls_url(self, host: str = "") -> str:
        """Return the AMQPS URL of `host`. The client must trust `certificate`."""
        return f"amqps://{USER}:{PASSWORD}@{LOOPBACK}:{self._tls_port}/{host}"

    @property
    def certificate(self) -> Path:
        return self.directory / "certificate.pem"

    def create_host(self) -> str:
        """Create an empty virtual host with a unique name, and return its URL."""
        name = f"scratch_{uuid.uuid4().hex}"
        self.evaluate(
            f'ok = rabbit_vhost:add(<<"{name}">>, <<"harness">>),'
            f'ok = rabbit_auth_backend_internal:set_permissions(<<"{USER}">>, <<"{name}">>,'
            '<<".*">>, <<".*">>, <<".*">>, <<"harness">>)'
        )
        return self.url(name)

    def drop_host(self, url: str) -> None:
        """Delete a virtual host with its queues, disconnecting its remaining clients."""
        self.evaluate(f'rabbit_vhost:delete(<<"{urlsplit(url).path[1:]}">>, <<"harness">>)')

    def count_messages(self, queue: str) -> int:
        """Count a quorum queue's messages, those that await acknowledgement included."""
        return int(
            self.evaluate(
                f'Name = {{resource, <<"/">>, queue, <<"{queue}">>}},'
                "{ok, Queue} = rabbit_amqqueue:lookup(Name),"
                "{ok, {_, Count}, _} = ra:local_query("
                "amqqueue:get_pid(Queue), fun rabbit_fifo:query_messages_total/1), Count"
            )
        )

    def get_replica_state(self, queue: str) -> str:
        """Return the Raft state of this node's replica of a quorum queue, such as "leader"."""
        return self.evaluate(
            f'{{ok, Queue}} = rabbit_amqqueue:lookup({{resource, <<"/">>, queue, <<"{queue}">>}}),'
            "{Name, _} = amqqueue:get_pid(Queue),"
            "case ets:lookup(ra_state, Name) of [Row] -> element(2, Row); [] -> stopped end"
        )

    @contextmanager
    def raise_disk_alarm(self) -> Iterator[None]:
        """Block every publisher, as when the disk is nearly full."""
        alarm = "{resource_limit, disk, node()}"
        self.evaluate(f"rabbit_alarm:set_alarm({{{alarm}, []}}), rabbit_alarm:get_alarms()")
        try:
            yield
        finally:
            self.evaluate(f"rabbit_alarm:clear_alarm({alarm}), rabbit_alarm:get_alarms()")

    @contextmanager
    def suspend_listeners(self) -> Iterator[None]:
        """Simulate an outage without a restart: close all connections and accept no new ones."""
        self.evaluate(
            "rabbit_maintenance:suspend_all_client_listeners(),"
            "rabbit_maintenance:close_all_client_connections()"
        )
        try:
            yield
        finally:
            self.evaluate("rabbit_maintenance:resume_all_client_listeners()")

    def evaluate(self, erlang: str) -> str:
        """Run expressions in the broker. This takes milliseconds, and rabbitmqctl a second."""
        node = ["-address", f"{LOOPBACK}:{self._node_port}", "-c", self._cookie]
        # The broker rejects a reused node name until it detects the previous node's exit.
        node += ["-h", f"caller{secrets.token_hex(8)}"]
        response = subprocess.check_output(
            [self._erl_call, *node, "-e"],
            input=f"{erlang}.\n",
            env=self._epmd_environment,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=60,
        )
        if not response.startswith("{ok,"):
            raise RuntimeError(f"the broker returned {response} for {erlang}")
        return response.strip().removeprefix("{ok,").removesuffix("}").strip()

    def _prepare(self) -> Command:
        server = DEBIAN_SERVER
        if not server.exists():
            server = find_program("rabbitmq-server", install=INSTALL_HINT)
        erlang = find_program("erl", install=INSTALL_HINT).parent
        self._erl_call = erlang / "erl_call"
        self._node_port, self._tls_port = find_free_port(), find_free_port()
        self._epmd_environment = {
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": str(self._epmd_port),
        }
        settings = {
            "listeners.tcp.default": f"{LOOPBACK}:{self.port}",
            "default_user": USER,
            "default_pass": PASSWORD,
            **(self._make_certificate() if self._tls else {}),
            **self._settings,
        }
        configuration = self.directory / "rabbitmq.conf"
        configuration.write_text("".join(f"{name} = {value}\n" for name, value in settings.items()))
        configuration.chmod(0o644)
        variables = {
            **self._epmd_environment,
            "HOME": self.directory,
            "PATH": f"{erlang}:/usr/bin:/bin",
            "LC_ALL": "C.UTF-8",
            "RABBITMQ_NODENAME": self._node_name,
            "RABBITMQ_DIST_PORT": self._node_port,
            "RABBITMQ_CONFIG_FILE": configuration,
            "RABBITMQ_CONF_ENV_FILE": self.directory / "none.conf",
            "RABBITMQ_ADVANCED_CONFIG_FILE": self.directory / "none.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.directory / "plugins",
            "RABBITMQ_MNESIA_BASE": self.directory / "data",
            "RABBITMQ_LOG_BASE": self.directory,
            "RABBITMQ_LOGS": "-",
            # Makes the script become the broker, instead of its parent.
            "RABBITMQ_ALLOW_INPUT": "yes",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"{ERLANG_FLAGS} -setcookie {self._cookie}",
        }
        assignments = [f"{name}={value}" for name, value in variables.items()]
        return ["env", *assignments, "sh", "-c", SHELL, "sh", erlang / "epmd", server]

    def _make_certificate(self) -> dict[str, object]:
        key = self.directory / "key.pem"
        self._run(
            [
                find_program("openssl", install="`apt install openssl`"),
                *("req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=broker"),
                *("-addext", f"subjectAltName=IP:{LOOPBACK}"),
                *("-keyout", key, "-out", self.certificate),
            ]
        )
        return {
            "listeners.ssl.default": f"{LOOPBACK}:{self._tls_port}",
            "ssl_options.certfile": self.certificate,
            "ssl_options.keyfile": key,
        }

    def _spawn(self, command: Command) -> subprocess.Popen[bytes]:
        log = self.directory / "server.log"
        self._previous_start_count = self._count_starts() if log.exists() else 0
        return super()._spawn(command)

    def _is_ready(self, process_id: int) -> bool:
        return self._count_starts() > self._previous_start_count

    def _count_starts(self) -> int:
        return self.log().count("Server startup complete")
