"""The `hub` commands."""

import shlex

import pytest

from tests.hub.environment import build_event


@pytest.fixture
def run_hub(run_cli):
    """Return a function that runs `sendoff hub` on a registry with two companies."""
    for command in ("company add acme", "company add other"):
        assert run_cli(f"hub {command}").text
    for name, company in ("erp", "acme"), ("depot", "acme"), ("rival", "other"):
        assert run_cli(f"hub system add {name} --company {company}").text
    return lambda command: run_cli("hub", *shlex.split(command))


def test_commands_that_only_read_create_no_store(run_cli, tmp_path):
    assert "there is no Sendoff store" in run_cli("hub system list").error_line
    assert "memory://" in run_cli("hub serve --url memory://").error_line
    assert list(tmp_path.iterdir()) == []


def test_token_is_alone_on_standard_output_and_is_never_shown_again(run_hub, tmp_path):
    [token] = run_hub("token rotate erp --overlap 15m").text.split()
    old, new = [
        entry for entry in run_hub("token list --json").json["tokens"] if entry["system"] == "erp"
    ]
    assert (bool(old["expires"]), new["expires"]) == (True, None)
    assert not any(token.encode() in file.read_bytes() for file in tmp_path.iterdir())
    assert new["id"] in run_hub(f"token revoke {token}").text
    assert token not in run_hub(f"token revoke {token}").error_line
    assert 'system "erp"' in run_hub(f"token revoke {old['id']}").text
    assert "erp" not in run_hub("token list").text


def test_routes_are_added_once_listed_and_removed_with_their_system(run_hub):
    for _ in range(2):
        added = run_hub("route add erp depot --exchange orders").text
    run_hub("route add erp rival --exchange orders --header eu=true --match any --cross-company")
    catch_all, by_header = run_hub("route list --json").json["routes"]
    assert (catch_all["pattern"], by_header["headers"]) == ("#", {"eu": True})
    assert catch_all["id"] in added
    assert 'any of {"eu":true}' in run_hub("route list").text
    run_hub(f"route remove {catch_all['id']}")
    run_hub("system remove rival")
    run_hub("system add rival --company acme")
    assert run_hub("route list").text == "There are no routes.\n"
    run_hub("company remove other")
    assert run_hub("company list --json").json == {"companies": [{"name": "acme", "systems": 3}]}


def test_omitted_limit_is_unchanged_until_it_is_lifted(run_hub):
    run_hub("system limit erp --rate 5/s")
    assert "rate 5/s, backlog 10" in run_hub("system limit erp --backlog 10").text
    assert run_hub("system list").text.splitlines()[2].split() == [
        "erp",
        "acme",
        "http",
        "0",
        "5/s",
        "10",
    ]
    assert "rate unlimited, backlog unlimited" in run_hub("system limit erp --lift").text


def test_invalid_command_prints_one_line_that_names_the_remedy(run_hub):
    run_hub("system add shop --company acme --amqp")
    run_hub("route add shop depot --exchange orders")
    remedies = {
        "route add erp rival --exchange orders": "--cross-company",
        "route add erp depo --exchange orders": "did you mean 'depot'",
        "route add erp depot --exchange 'a b'": "exchange='a b'",
        "route add erp depot --exchange a --pattern b --header c=d": "omit the other options",
        "route add erp depot --exchange a --type direct": "--pattern",
        "route add erp shop --exchange orders --type fanout": "one type",
        "route add shop shop --exchange orders": "both on the broker",
        "route remove 123": "there is no route",
        "system add erp --company other": "already",
        "system add a/b --company acme": "ASCII letters",
        "system add till --company acne": "did you mean 'acme'",
        "system add till --company acme --rate fast": '"100/s"',
        "system limit erp --backlog 0": "from 1",
        "system limit erp": "--lift",
        "token add shop": "takes no token",
        "company remove acme": "remove depot, erp, shop first",
        "serve --port 70000": "65,535",
        "serve --bus http://user:secret@host": "amqp://",
        "serve --certificate missing.pem": "PEM",
    }
    for command, remedy in remedies.items():
        assert remedy in run_hub(command).error_line


def test_system_with_waiting_events_is_removed_only_with_discard(hub, erp, depot, run_cli):
    erp.publish(build_event())
    assert "--discard" in run_cli("hub system remove depot --url", hub.store_url).error_line
    assert run_cli("hub system remove depot --discard --url", hub.store_url).text
    assert hub.count_backlog("depot") == 0


def test_event_that_blocks_a_queue_can_be_listed_and_cancelled(
    hub, erp, depot, run_cli, monkeypatch
):
    monkeypatch.setenv("SENDOFF_URL", hub.store_url)
    erp.publish(build_event("poison"), build_event("next"))
    batch = depot.receive(hold=600)
    assert run_cli("pause sendoff:hub:depot").text
    depot.acknowledge(batch, count=0)
    assert depot.consume_events() == []
    first, _ = run_cli("jobs --json").json["jobs"]
    assert "poison" in str(first)
    assert run_cli("cancel", first["id"]).text
    assert run_cli("resume sendoff:hub:depot").text
    assert depot.consume_events() == ["next"]


def test_purge_files_deletes_only_what_no_waiting_event_needs(hub, erp, depot, run_cli):
    needed, _ = (erp.post("/v1/attachments", content=b"1").json() for _ in range(2))
    erp.publish(build_event(attachments={"a": needed}))
    purged = run_cli(
        "hub purge-files --older-than 0 --files", hub.files_directory, "--url", hub.store_url
    )
    assert (purged.text, (hub.files_directory / needed["path"]).exists()) == (
        "Deleted 1 file.\n",
        True,
    )


def test_port_in_use_is_reported_in_one_line(hub, run_cli):
    assert "--port" in run_cli("hub serve --port", hub.port).error_line
