apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm-runner
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: llm-runner }
  strategy:
    # Replace in place: an extra pod would wait for a GPU that a full cluster does not have.
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: llm-runner }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      terminationGracePeriodSeconds: 75 # the pause before SIGTERM, DRAIN_SECONDS, and time to exit
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: worker
          image: llm-runner
          envFrom:
            - configMapRef: { name: llm-runner }
            - secretRef: { name: llm-runner, optional: true } # AUTH_TOKEN, HF_TOKEN
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: "2", memory: 8Gi }
            limits: { nvidia.com/gpu: "1" }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          startupProbe: # 30 minutes to download and load
            httpGet: { path: /ready, port: http }
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe: # not /health, which answers 200 even when the engine is dead
            httpGet: { path: /ready, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop: # keep admitting until every proxy has heard that this pod is leaving
              exec: { command: [sleep, "5"] }
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: scratch, mountPath: /cache, subPath: cache }
            - { name: scratch, mountPath: /tmp, subPath: tmp }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: llm-runner-models }
        - name: scratch
          emptyDir: {}
        - name: shm # for NCCL, if a pod is given several GPUs
          emptyDir: { medium: Memory, sizeLimit: 1Gi }
