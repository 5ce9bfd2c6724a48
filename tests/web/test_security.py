"""The Host check that the hub and the dashboard share."""

import pytest

from sendoff import ConfigurationError
from sendoff.web.security import HostAllowlist


@pytest.mark.parametrize("header", ["localhost", "[::1]:80", "127.0.0.1:1", "Ops.Example:8443"])
def test_loopback_and_listed_hosts_are_allowed_with_any_port(header):
    assert HostAllowlist(["ops.EXAMPLE"]).allows_host(header)


@pytest.mark.parametrize(
    "header",
    ["", "other.example", "a@localhost", "localhost/a", "localhost:a", "[localhost]", "::1:80"],
)
def test_unlisted_or_malformed_host_is_refused(header):
    assert not HostAllowlist([], allows_ip_addresses=True).allows_host(header)


@pytest.mark.parametrize("header", ["192.0.2.1", "[2001:db8::1]:8750"])
def test_other_ip_addresses_are_allowed_only_on_request(header):
    assert not HostAllowlist([]).allows_host(header)
    assert HostAllowlist([], allows_ip_addresses=True).allows_host(header)


@pytest.mark.parametrize("host", ["https://a.example", "a.example:80", "*.example"])
def test_host_that_could_never_match_is_a_configuration_error(host):
    with pytest.raises(ConfigurationError, match="bare name"):
        HostAllowlist([host])
