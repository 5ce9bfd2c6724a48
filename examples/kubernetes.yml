# A worker for the App of shop.tasks. docs/kubernetes.md explains each setting.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop-worker
spec:
  selector:
    matchLabels: {app: shop-worker}
  template:
    metadata:
      labels: {app: shop-worker}
    spec:
      terminationGracePeriodSeconds: 70
      enableServiceLinks: false
      containers:
        - name: worker
          image: shop:1.0
          command: [sendoff, worker]
          env:
            - {name: SENDOFF_APP, value: "shop.tasks:app"}
            - {name: SENDOFF_GRACE, value: 1m}
            - {name: SENDOFF_MAX_CONCURRENCY, value: "20"}
            - {name: SENDOFF_MAX_MEMORY, value: 400MiB}
            - {name: SENDOFF_LOG_FORMAT, value: json}
            - {name: SENDOFF_METRICS_HOST, value: 0.0.0.0}
            - {name: SENDOFF_METRICS_PORT, value: "9464"}
            - name: SENDOFF_URL
              valueFrom:
                secretKeyRef: {name: shop-database, key: url}
          ports:
            - {name: metrics, containerPort: 9464}
          livenessProbe:
            httpGet: {path: /health/live, port: metrics}
          readinessProbe:
            httpGet: {path: /health/ready, port: metrics}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 1Gi}
---
# Run this to its end before each rollout.
apiVersion: batch/v1
kind: Job
metadata:
  name: shop-migrate
spec:
  ttlSecondsAfterFinished: 600
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: migrate
          image: shop:1.0
          command: [sendoff, migrate]
          env:
            - name: SENDOFF_URL
              valueFrom:
                secretKeyRef: {name: shop-database, key: url}
---
# Requires KEDA, and a Prometheus server that scrapes the workers.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: shop-worker
spec:
  scaleTargetRef: {name: shop-worker}
  minReplicaCount: 1
  maxReplicaCount: 4
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  triggers:
    - type: prometheus
      metricType: Value
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: max(sendoff_queue_lag_seconds{queue="default"})
        threshold: "30"
