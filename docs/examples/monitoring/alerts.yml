groups:
  - name: litestar-queues
    rules:
      - alert: QueueUnhealthy
        expr: max by (queue_namespace, kind) (litestar_queues_problems) > 0
        for: 2m
        annotations:
          summary: "{{ $labels.kind }}: run `litestar queues health` for the names and the remedy."

      - alert: QueueMetricsMissing
        expr: absent(litestar_queues_problems)
        for: 5m
        annotations:
          summary: "No process reports on the queue, so no other alert can fire."

      - alert: QueueFallsBehind
        expr: max by (queue_namespace, queue) (litestar_queues_oldest_due_seconds) > 600
        for: 5m
        annotations:
          summary: "A job in {{ $labels.queue }} has waited {{ $value | humanizeDuration }}."

      - alert: JobsFail
        expr: sum by (queue_namespace, task) (increase(litestar_queues_attempts_total{outcome="failed"}[15m])) > 0
        annotations:
          summary: "Jobs of {{ $labels.task }} have failed with no retry left."
