"""Masks the sensitive values of stored jobs, for pages, tables and search results."""

from collections.abc import Iterable

from msgspec.structs import replace

from sendoff.core.history import POLICIES_SECTION, StoredPolicies
from sendoff.core.job import JobRecord
from sendoff.core.masking import Masker
from sendoff.core.text import mask_secrets
from sendoff.stores.roles import MetadataStore


def read_policies(store: MetadataStore) -> StoredPolicies:
    """Return the policies that producers and workers have stored for their tasks."""
    return StoredPolicies(store.read_entries(POLICIES_SECTION).entries)


def mask_jobs(store: MetadataStore, jobs: Iterable[JobRecord]) -> list[JobRecord]:
    """Return copies of `jobs` with no sensitive value. Needs none of the tasks' code."""
    policies = read_policies(store)
    return [mask_job(job, policies.get_policy(job.task, job.app).masker) for job in jobs]


def mask_job(job: JobRecord, masker: Masker) -> JobRecord:
    """Return a copy of `job` in which `masker` has masked each field that holds users' data."""
    secrets = masker.list_secrets(job.payload, job.headers, job.context)
    if (progress := job.progress) and progress.message:
        progress = replace(progress, message=mask_secrets(progress.message, secrets))
    return replace(
        job,
        progress=progress,
        payload=masker.mask_json(job.payload),
        headers=job.headers and masker.mask_json(job.headers),
        context=job.context and masker.mask_json(job.context),
        result=job.result and masker.mask_result(job.result, secrets),
        failures=[
            replace(failure, error=mask_secrets(failure.error, secrets)) for failure in job.failures
        ],
    )
