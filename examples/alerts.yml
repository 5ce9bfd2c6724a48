# Prometheus rules. Every worker shows the whole store's figures, hence the max.
groups:
  - name: sendoff
    rules:
      - alert: SendoffHasNoWorker
        expr: absent(sendoff_store_up)
        for: 2m
        annotations:
          summary: No worker answers
      - alert: SendoffStoreDown
        expr: min(sendoff_store_up) == 0
        for: 1m
        annotations:
          summary: A worker cannot reach its store
      - alert: SendoffQueueBehind
        expr: max by (queue) (sendoff_queue_lag_seconds) > 300 unless on (queue) sendoff_queue_paused == 1
        for: 5m
        annotations:
          summary: "Jobs of {{ $labels.queue }} wait over five minutes: run sendoff doctor"
      - alert: SendoffKeysHeld
        expr: max by (queue) (sendoff_queue_held_keys) > 0
        annotations:
          summary: "Dead jobs hold up keys of {{ $labels.queue }}"
      - alert: SendoffJobsDied
        expr: max by (queue) (increase(sendoff_deaths_total[15m])) > 0
        annotations:
          summary: "Jobs of {{ $labels.queue }} went to the dead letters"
      - alert: SendoffTaskFailing
        expr: max by (task) (rate(sendoff_task_failures_total[5m])) > max by (task) (rate(sendoff_task_completions_total[5m]))
        for: 10m
        annotations:
          summary: "Most attempts of {{ $labels.task }} fail: run sendoff doctor"
      - alert: SendoffQueueOverflows
        expr: max by (queue) (rate(sendoff_shed_total[5m]) + rate(sendoff_refused_total[5m])) > 0
        for: 5m
        annotations:
          summary: "{{ $labels.queue }} is full, and turns jobs away"
      - alert: SendoffBusDown
        expr: max by (system, role) (sendoff_bus_up) == 0
        for: 5m
        annotations:
          summary: "{{ $labels.system }} is not {{ $labels.role }} messages: run sendoff status"
