"""A job that always fails is dead after three attempts, and delays no other job."""

import logging
import time
from itertools import pairwise

import sendoff

logging.getLogger("sendoff").setLevel(logging.CRITICAL)
app = sendoff.App("memory://")
# With concurrency=1, a retry that held the slot during its backoff would block every other job.
app.queue("default", concurrency=1)
started: list[str] = []


@app.task(retry=sendoff.Retry(attempts=3, base=0.5))
def resize_image(image: str) -> None:
    started.append(image)
    if image == "corrupt.png":
        raise ValueError(f"{image} is not an image")


images = ["corrupt.png", *(f"photo-{number}.png" for number in range(20))]
app.enqueue_many(resize_image.job(image) for image in images)
with app.worker():
    while not (dead := app.jobs(state="dead")):
        time.sleep(0.05)

[poison_job] = dead
other_count = started[1:].index("corrupt.png")
print(
    f"{other_count} of 20 other jobs ran while job {poison_job.id} waited for its second attempt."
)
for earlier, later in pairwise(poison_job.failures):
    print(f"Attempt {later.attempt} came {later.at - earlier.at:.2f} s after the one before.")
error = poison_job.failures[-1].error.splitlines()[0]
print(f"Job {poison_job.id} is dead after {poison_job.attempts} attempts: {error}")
