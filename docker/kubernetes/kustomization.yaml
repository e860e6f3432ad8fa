apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - models.yaml
  - disruption-budget.yaml
  - autoscaler.yaml
images:
  - name: llm-runner
    newName: llm-runner # where you pushed the image
    newTag: 0.1.0
configMapGenerator:
  - name: llm-runner
    literals:
      - MODEL_ID=HuggingFaceTB/SmolLM2-360M-Instruct
      - CAPACITY=32
      - DRAIN_SECONDS=60
      - LOG_FORMAT=json
