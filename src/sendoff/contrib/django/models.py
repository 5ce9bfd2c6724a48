"""The model behind the dashboard's permissions. Django also needs this module for post_migrate."""

from typing import override

from django.db import models


class _EmptyManager(models.Manager["Dashboard"]):
    """Keeps commands that read every model, such as dumpdata, from querying a missing table."""

    @override
    def get_queryset(self) -> models.QuerySet[Dashboard]:
        return super().get_queryset().none()


class Dashboard(models.Model):
    """Has no table. It gives the admin an entry, and the permissions to view and change."""

    id = models.BigAutoField(primary_key=True)
    objects = _EmptyManager()

    class Meta:
        managed = False
        base_manager_name = "objects"
        default_permissions = ("view", "change")
        verbose_name = verbose_name_plural = "dashboard"
