# docker build -f docker/Dockerfile --target cuda -t llm-runner .
# docker build -f docker/Dockerfile --target cpu --build-arg TORCH_INDEX_URL=… -t llm-runner:cpu .
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BASE_IMAGE} AS base
COPY docker/scripts/ /opt/scripts/
RUN /opt/scripts/install-system.sh
# Everything written at run time goes under /cache, so /models and the root can be read-only.
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/cache \
    XDG_CACHE_HOME=/cache \
    HUMMING_CACHE_DIR=/cache/humming \
    TRITON_CACHE_DIR=/cache/triton \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    PYTHONUNBUFFERED=1 \
    MODEL_DIR=/models \
    HOST=0.0.0.0 \
    PORT=8000
WORKDIR /cache
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m CMD ["python", "-I", "/opt/scripts/healthcheck.py"]
ENTRYPOINT ["llm-runner"]
CMD ["serve"]

FROM base AS wheel
COPY README.md pyproject.toml /src/
COPY app/ /src/app/
COPY runner/ /src/runner/
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /src

# Each target installs its dependencies before the wheel, so a change of code rebuilds one small layer.
FROM base AS cpu
ARG TORCH_INDEX_URL
COPY constraints.txt pyproject.toml /opt/pins/
RUN /opt/scripts/install-dependencies.sh cpu /opt/pins
COPY --from=wheel /wheel/ /opt/wheel/
RUN pip install --no-cache-dir --no-deps /opt/wheel/*.whl
USER 10001

# torch's wheels bring the CUDA libraries and Humming's the compiler. The container runtime mounts the driver.
FROM base AS cuda
ARG TORCH_INDEX_URL
COPY constraints.txt pyproject.toml /opt/pins/
RUN /opt/scripts/install-dependencies.sh cuda /opt/pins
COPY --from=wheel /wheel/ /opt/wheel/
RUN pip install --no-cache-dir --no-deps /opt/wheel/*.whl
ENV CUDA_DEVICE_ORDER=PCI_BUS_ID \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001
