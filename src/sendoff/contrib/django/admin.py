"""Adds the dashboard to Django's admin site, behind its login and permissions."""

from typing import TYPE_CHECKING, override

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.views.decorators.csrf import csrf_exempt

from sendoff.contrib.django.dashboard import serve_dashboard
from sendoff.contrib.django.models import Dashboard

if TYPE_CHECKING:
    _ModelAdmin = admin.ModelAdmin[Dashboard]
else:
    _ModelAdmin = admin.ModelAdmin


@admin.register(Dashboard)
class DashboardAdmin(_ModelAdmin):
    """Serves the dashboard, which is read-only for a user without the change permission."""

    @override
    def get_urls(self) -> list[URLPattern]:
        # The dashboard sets its own cache headers, and refuses a POST from another origin.
        view = self.admin_site.admin_view(csrf_exempt(self._serve_page), cacheable=True)
        # An action such as Stop waits for a worker, which must see its writes.
        for alias in connections:
            view = transaction.non_atomic_requests(alias)(view)
        return [path("", view, name="sendoff_dashboard_changelist"), path("<path:page>", view)]

    @override
    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def _serve_page(self, request: HttpRequest, page: str = "") -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        return serve_dashboard(request, page, read_only=not self.has_change_permission(request))
