"""`sendoff hub backup` of a running hub, and `sendoff hub restore`."""

import json
from contextlib import ExitStack, closing

import pytest

from sendoff.attachments.ownership import list_inherited_directories
from tests.hub.environment import HubEnvironment, build_event, get_event_data, on_both_stores
from tests.hub.test_attachments import LARGE_CONTENT, list_files


@pytest.fixture
def restore_hub(store_url, run_cli, request, tmp_path):
    """Restores the directory "backup" to a new store of the same kind, and starts its hub."""
    with ExitStack() as cleanup:

        def restore(*options):
            url, files = f"sqlite:///{tmp_path}/restored.db", tmp_path / "restored-files"
            if store_url.startswith("postgres"):
                postgres = request.getfixturevalue("postgres")
                cleanup.callback(postgres.drop_database, url := postgres.create_database())
            assert run_cli("hub restore backup --url", url, "--files", files, *options).text
            return cleanup.enter_context(closing(HubEnvironment(url, files))).start()

        yield restore


@on_both_stores
def test_restored_hub_has_the_events_files_routes_and_deduplication(
    hub, erp, depot, run_cli, restore_hub
):
    reference = erp.post("/v1/attachments", content=LARGE_CONTENT).json()
    events = [build_event(1, attachments={"scan": reference}), build_event(2)]
    erp.publish(*events)
    assert "and 1 file from" in run_cli("hub backup backup --url", hub.store_url).text
    erp.publish(build_event("after the backup"))
    stale_batch = depot.receive()

    restored = restore_hub("--keep-tokens")
    erp, depot = map(restored.create_token_client, (erp.token, depot.token))
    assert erp.publish(events[1], build_event(3)) == ["duplicate", "accepted"]
    batch = depot.receive()
    assert get_event_data(batch) == [1, 2, 3]
    assert depot.get(json.loads(batch["events"][0]["attachments"])["scan"]["url"]).content == (
        LARGE_CONTENT
    )
    depot.acknowledge(batch, count=0)
    depot.acknowledge(stale_batch)
    assert depot.consume_events() == [3]
    assert list_inherited_directories(restored.store) == []
    refusal = run_cli("hub restore backup --files other --url", restored.store_url).error_line
    assert "--url" in refusal


def test_restore_does_not_revive_a_token_that_was_revoked_after_the_backup(
    hub, erp, run_cli, restore_hub
):
    run_cli("hub backup backup --url", hub.store_url)
    hub.admin.revoke_token(erp.token)
    restored = restore_hub()
    assert restored.create_token_client(erp.token).get("/v1/system").status_code == 401
    new_token = restored.admin.add_token("erp")
    assert restored.create_token_client(new_token).get("/v1/system").status_code == 200


def test_backup_has_a_file_that_arrives_just_before_the_snapshot(
    hub, erp, run_cli, monkeypatch, tmp_path
):
    from sendoff.stores.sqlite.dump import dump_store

    def upload_and_dump(*arguments):
        erp.post("/v1/attachments", content=b"late")
        dump_store(*arguments)

    monkeypatch.setattr("sendoff.stores.sqlite.dump.dump_store", upload_and_dump)
    run_cli("hub backup backup --url", hub.store_url)
    assert [path.read_bytes() for path in list_files(tmp_path / "backup/files")] == [b"late"]


def test_incomplete_or_mismatched_backup_is_refused(hub, erp, run_cli, tmp_path):
    erp.post("/v1/attachments", content=b"scan")
    run_cli("hub backup backup --url", hub.store_url)
    assert "not empty" in run_cli("hub backup backup --url", hub.store_url).error_line
    assert "same kind" in run_cli("hub restore backup --url memory://").error_line
    list_files(tmp_path / "backup/files")[0].unlink()
    assert "0 of its 1 files" in run_cli("hub restore backup").error_line
    (tmp_path / "backup/manifest.json").unlink()
    assert "no valid manifest.json" in run_cli("hub restore backup").error_line
    assert not (tmp_path / "sendoff.db").exists()
