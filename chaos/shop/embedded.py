"""An embedded worker, whose handlers keep running after it loses its claims."""

import signal
import threading

from chaos.shop.workflows import app

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with app.worker(queues=["effects", "bounded", "workflows"]):
        threading.Event().wait()
