"""The hub: an HTTP message broker, backed by a store, for systems that share no database.

A system is an application with a token. It is the source of the events that it publishes, and the
receiver of those that are routed to it. The registry lists the systems, tokens and routes.
"""
