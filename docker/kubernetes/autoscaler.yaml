# Needs an adapter, such as prometheus-adapter, that serves the metric to the custom metrics API.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: llm-runner
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: llm-runner }
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: { name: llm_runner_occupancy }
        target: { type: AverageValue, averageValue: 700m }
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600 # a worker is slow to bring back
