"""The publishing and subscribing applications of the `bus` run."""
