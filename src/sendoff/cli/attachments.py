"""`sendoff attachments`: decides who deletes the attachments of a copied or moved store."""

from sendoff.attachments.ownership import assign_inherited_directories, list_inherited_directories
from sendoff.cli.connection import (
    open_existing_store,
)
from sendoff.cli.options import Flag, Url
from sendoff.core.text import escape_control_characters
from sendoff.errors import ConfigurationError


def manage_attachments(*, adopt: Flag = False, disown: Flag = False, url: Url = None) -> None:
    """List, adopt or disown the attachment directories of a copied or moved store.

    Parameters
    ----------
    adopt
        The original store is no longer in use: let this one delete its unused attachments.
    disown
        This store is a copy: leave those attachments to the original, and end doctor's warning.
    """
    if adopt and disown:
        raise ConfigurationError("--adopt and --disown are mutually exclusive")
    store = open_existing_store(url)
    if adopt or disown:
        paths = assign_inherited_directories(store, adopt=adopt)
    else:
        paths = list_inherited_directories(store)
    verb = "Adopted" if adopt else "Disowned" if disown else "Inherited"
    for path in paths:
        print(f"{verb} {escape_control_characters(path)}")
    if not paths:
        print("This store has no inherited attachment directory.")
