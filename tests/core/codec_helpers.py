"""Runs handlers through their codecs, with no store."""

import sendoff


def build_codec(function, **app_options):
    app = sendoff.App("memory://", **app_options)
    return app.task(function, name="task")._definition.codec


def call_through_codec(function, *args, **kwargs):
    """Encode the arguments, decode them, and return what `function` returns for them."""
    codec = build_codec(function)
    return codec.call_handler(codec.encode_arguments(args, kwargs))
