apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: llm-runner-models
spec:
  accessModes: [ReadWriteMany] # pods on several nodes share one download
  resources:
    requests: { storage: 100Gi }
