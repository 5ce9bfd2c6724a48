from concurrent.futures import ThreadPoolExecutor

import pytest


def test_each_write_increments_the_revision_of_its_section(backend, clock):
    escaped_key, value = "'\"\\é", '{"x": "\\u0000"}'
    backend.write_entries("section", {"a": "1", "b": "2", escaped_key: value})
    backend.write_entries("section", {"a": None, "b": "3", "absent": None})
    section, other = backend.read_entries("section"), backend.read_entries("other")
    assert (section.revision, section.entries) == (2, {"b": "3", escaped_key: value})
    assert (other.revision, other.entries, other.now) == (0, {}, clock.now.timestamp())
    assert (backend.get_revision("section"), backend.get_revision("other")) == (2, 0)


def test_key_range_includes_start_and_excludes_stop(backend):
    backend.write_entries("section", dict.fromkeys("abcd", "1"))
    assert backend.read_entries("section", "b", "d").entries.keys() == {"b", "c"}


def test_write_with_another_expected_revision_changes_nothing(backend):
    assert not backend.write_entries("section", {"a": "0"}, expected_revision=1)
    assert backend.write_entries("section", {"a": "1"}, expected_revision=0)
    assert not backend.write_entries("section", {"a": None}, expected_revision=0)
    assert not backend.write_entries("section", {"a": "2"}, expected_revision=2)
    section = backend.read_entries("section")
    assert (section.revision, section.entries) == (1, {"a": "1"})


@pytest.mark.parametrize("revision", [0, 1])
def test_one_of_several_concurrent_conditional_writes_succeeds(backend, revision):
    def write_key(key):
        return backend.write_entries("section", {key: "1"}, expected_revision=revision)

    if revision:
        backend.write_entries("section", {})
    with ThreadPoolExecutor(6) as executor:
        assert sum(executor.map(write_key, "abcdef")) == 1
    assert len(backend.read_entries("section").entries) == 1


def test_get_time_reads_the_clock_of_the_store(backend, clock):
    clock.advance(3600)
    assert backend.get_time() == clock.now.timestamp()
