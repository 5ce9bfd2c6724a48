"""A project's own tests, which run under `manage.py test` on Django's test databases."""

from uuid import UUID

from django.db import transaction
from django.test import SimpleTestCase, TestCase, TransactionTestCase

import sendoff
from sendoff.contrib.django import app
from sendoff.contrib.django.project import app_state
from sendoff.testing import Sandbox

from . import tasks
from .models import Note

app.queue("other", capacity=2, overflow="reject")


class SharedTests:
    def setUp(self):
        self.assertEqual(app.jobs(), [], "an earlier test left jobs behind")

    def test_job_sees_the_tests_rows_and_the_test_sees_its_result(self):
        Note.objects.create(text="first")
        results = [tasks.write.enqueue("second"), tasks.awrite.enqueue("third")]
        self.assertEqual(len(app.jobs()), 2)
        app.drain()
        for result in results:
            result.refresh()
        self.assertEqual(sorted(result.return_value for result in results), [2, 3])

    def test_rollback_removes_the_job(self):
        with transaction.atomic():
            tasks.echo.enqueue()
            transaction.set_rollback(True)
        self.assertEqual(app.jobs(), [])

    def test_failed_query_fails_only_its_job(self):
        failing = tasks.query.enqueue("SELECT * FROM missing")
        tasks.write.enqueue("after")
        with self.assertLogs("sendoff"), self.assertLogs("django.tasks"):
            app.drain()
        failing.refresh()
        self.assertEqual((failing.status, tasks.list_notes()), ("FAILED", ["after"]))

    def test_retries_batches_messages_and_complete_work(self):
        retried = tasks.succeed_on.enqueue(2)
        tasks.native_batch.enqueue("batch")
        tasks.events.publish("note.new", "message")
        tasks.write_exactly_once.enqueue("once")
        app.drain()
        retried.refresh()
        self.assertEqual(retried.return_value, 2)
        self.assertEqual(sorted(tasks.list_notes()), ["batch", "message", "once"])

    def test_workflows_and_signals_use_the_tests_connection(self):
        handle = tasks.write_in_child.enqueue()
        app.drain()
        child = tasks.write_signalled_text.handle(handle.list_steps()[-1].job_id)
        with transaction.atomic():
            child.send_signal("text", "rolled back")
            transaction.set_rollback(True)
        child.send_signal("text", "child")
        app.drain()
        self.assertEqual((handle.result(0), tasks.list_notes()), ("child", ["parent", "child"]))

    async def test_async_test_enqueues_and_drains(self):
        handle = await tasks.native.aenqueue(UUID(int=7))
        await app.adrain()
        self.assertEqual(await handle.aresult(), 7)

    def test_capacity_and_keys_are_reset(self):
        bounded = tasks.echo.using(queue_name="other")
        bounded.using(idempotency_key="key").enqueue()
        bounded.enqueue()
        self.assertRaises(sendoff.QueueFull, bounded.enqueue)

    test_capacity_and_keys_are_reset_again = test_capacity_and_keys_are_reset


class AtomicTests(SharedTests, TestCase):
    def test_worker_is_refused_with_the_remedy(self):
        with self.assertRaisesRegex(sendoff.ConfigurationError, r"app\.drain"), app.worker():
            pass

    def test_sandbox_lists_a_django_tasks_jobs_and_advances_to_its_retry(self):
        with Sandbox(app) as sandbox, self.assertLogs("sendoff"):
            Note.objects.create(text="taken")
            result = tasks.awrite.enqueue("taken")
            (job,) = sandbox.enqueued(tasks.awrite.module_path)
            self.assertEqual((job.arguments, sandbox.run()), ({"text": "taken"}, 1))
            Note.objects.all().delete()
            sandbox.advance(60)
            result.refresh()
        self.assertEqual((result.attempts, tasks.list_notes(), app.jobs()), (2, ["taken"], []))


class CommittingTests(SharedTests, TransactionTestCase):
    def test_worker_closes_its_connections_or_rejects_an_in_memory_database(self):
        if app_state.database.is_in_memory:
            self.assertRaises(sendoff.ConfigurationError, app.worker().__enter__)
            return
        with app.worker():
            self.assertEqual(tasks.native.enqueue(UUID(int=1)).result(30), 1)


class NoDatabaseTests(SimpleTestCase):
    def test_enqueue_is_refused_like_any_query(self):
        self.assertRaisesRegex(AssertionError, "not allowed in SimpleTestCase", tasks.echo.enqueue)
