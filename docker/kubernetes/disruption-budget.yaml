apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: llm-runner
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: llm-runner }
