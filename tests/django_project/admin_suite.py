"""Django tests of the dashboard in the admin. test_admin.py runs them in a project of its own."""

import re
from io import StringIO

from django.contrib.auth.models import Permission, User
from django.core.management import call_command
from django.test import Client, TestCase

from sendoff.contrib.django import app

URL = "/admin/sendoff/dashboard/"
PAUSE_URL = f"{URL}pause?queue=default"


class DashboardTests(TestCase):
    def setUp(self):
        self.client = Client(enforce_csrf_checks=True)
        self.job_id = app.enqueue_by_name("greet", {"name": "<b>Zoë</b>"}).id

    def log_in(self, *codenames, is_staff=True):
        user = User.objects.create(username=f"user{User.objects.count()}", is_staff=is_staff)
        user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
        self.client.force_login(user)

    def is_paused(self):
        return app.status()[0].paused

    def test_other_users_are_refused(self):
        for log_in in lambda: None, lambda: self.log_in("change_dashboard", is_staff=False):
            log_in()
            for response in self.client.get(f"{URL}jobs"), self.client.post(PAUSE_URL):
                self.assertTrue(response.url.startswith("/admin/login/"))
        self.log_in()
        self.assertNotContains(self.client.get("/admin/"), URL)
        for response in self.client.get(URL), self.client.post(PAUSE_URL):
            self.assertEqual(response.status_code, 403)
        self.assertFalse(self.is_paused())

    def test_view_permission_is_read_only(self):
        self.log_in("view_dashboard")
        self.assertContains(self.client.get("/admin/"), f'href="{URL}"')
        page = self.client.get(f"{URL}job", {"id": self.job_id})
        self.assertContains(page, "&lt;b&gt;Zoë")
        self.assertNotContains(page, 'method="post"')
        self.assertEqual(page["Cache-Control"], "no-store")
        stylesheet = re.search(r'href="(?:\./)?([^"]*\.css[^"]*)"', page.text)[1]
        self.assertIn("text/css", self.client.get(URL + stylesheet)["Content-Type"])
        self.assertEqual(self.client.post(PAUSE_URL).status_code, 403)
        self.assertFalse(self.is_paused())

    def test_change_permission_allows_actions_from_the_same_origin(self):
        self.log_in("change_dashboard")
        for headers in {"Origin": "https://example.org"}, {"Sec-Fetch-Site": "cross-site"}:
            self.assertEqual(self.client.post(PAUSE_URL, headers=headers).status_code, 403)
        self.assertFalse(self.is_paused())
        response = self.client.post(PAUSE_URL, headers={"Origin": "http://testserver"}, follow=True)
        self.assertContains(response, "Paused")
        self.assertTrue(self.is_paused())

    async def test_pages_are_served_under_asgi(self):
        user = await User.objects.acreate(username="root", is_staff=True, is_superuser=True)
        await self.async_client.aforce_login(user)
        self.assertContains(await self.async_client.get(f"{URL}jobs", {"q": "Zoë"}), "greet")
        self.assertEqual((await self.async_client.get(f"{URL}missing")).status_code, 404)

    def test_model_needs_no_table_or_migration(self):
        call_command("dumpdata", "--all", stdout=StringIO())
        call_command("makemigrations", "--check", stdout=StringIO())
