# A worker for each GPU behind HAProxy. For a further GPU, add a worker, its WORKER_n below,
# and its `server` line in haproxy.cfg.
name: llm-runner

x-worker: &worker
  image: llm-runner
  restart: unless-stopped
  stop_grace_period: 70s # longer than DRAIN_SECONDS
  shm_size: 1g # for NCCL, if a worker is given several GPUs
  environment:
    MODEL_ID: ${MODEL_ID:?set MODEL_ID to the model to serve}
    DRAIN_SECONDS: "60"
    # These are passed on when they are set.
    ALLOWED_ORIGINS:
    AUTH_TOKEN:
    CAPACITY:
    HF_TOKEN:
    MIN_TOKENS_PER_SECOND:
    PIPELINE:
    QUANTIZATION:
  volumes:
    - ${MODELS:-models}:/models
    - cache:/cache

services:
  worker-0:
    <<: *worker
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }]

  worker-1:
    <<: *worker
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["1"], capabilities: [gpu] }]

  haproxy:
    image: haproxy:2.6
    restart: unless-stopped
    ports:
      - ${PUBLISH:-127.0.0.1:8000}:8000
    environment:
      LISTEN: :8000
      WORKER_0: worker-0:8000
      WORKER_1: worker-1:8000
      OVERLOAD_STATUS: ${OVERLOAD_STATUS:-503}
      PIPELINE:
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro

volumes:
  cache:
  models:
