"""Nothing imports this module, so a worker knows its tasks only by their stored paths."""

from django.tasks import task

from .tasks import calls


@task(queue_name="other")
def discoverable():
    calls.append("discoverable")


@task(backend="immediate")
def of_another_backend():
    calls.append("of_another_backend")


def plain():
    calls.append("plain")


alias = discoverable
