"""Inspects the jobs that a worker has left in the store."""


def count_unattempted_jobs(app):
    """Return the number of ready jobs with no attempt, crash or failure."""
    return sum(
        (job.state, job.attempts, job.crashes, job.failures) == ("ready", 0, 0, [])
        for job in app.jobs(limit=10**6)
    )
