apiVersion: v1
kind: Service
metadata:
  name: llm-runner
spec:
  selector: { app.kubernetes.io/name: llm-runner }
  ports:
    - { name: http, port: 8000, targetPort: http }
