"""Moves messages from the outbox to subscribers or to the bus, and from the bus to the inbox.

A system is a named App on a bus. A delivery is the copy of a message for one subscriber, and waits
in an overflow queue while the subscriber's queue is full.
"""
