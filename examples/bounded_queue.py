"""Enqueues 20 jobs to a queue with capacity 4, then runs the jobs that were accepted."""

import logging

import sendoff

logging.getLogger("sendoff").setLevel(logging.ERROR)
app = sendoff.App("memory://")
app.queue("mail", capacity=4, overflow="reject")
sent: list[int] = []


@app.task(queue="mail", retry=sendoff.Retry(base=60))
def send_mail(number: int) -> None:
    if number == 3:
        raise ConnectionError("the mail server is busy")
    sent.append(number)


accepted, errors = [], []
for number in range(1, 21):
    try:
        accepted.append(send_mail.enqueue(number))
    except sendoff.QueueFull as error:
        errors.append(error)
print(f"Offered 20 jobs: {len(accepted)} accepted, {len(errors)} refused.")
print(f"The first refusal: {errors[0]}")

app.drain()
retrying = app.jobs(state="scheduled")
print(f"After the worker ran: {len(sent)} finished, {len(retrying)} waiting for a retry.")
