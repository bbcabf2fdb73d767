# Adds Thrud to a vLLM image. This file has not been built: see docs/platforms.md.
#
#   docker build --build-arg VLLM_IMAGE=vllm/vllm-openai:v0.35.0 --build-arg CUDA_ARCHS=110 -t thrud .
#   docker run --runtime nvidia --gpus all --ipc host -p 8000:8000 -v "$PWD/configs:/configs:ro" \
#     -v "$HOME/.cache/huggingface:/root/.cache/huggingface" thrud serve /configs/VENDOR/MODEL/NAME

ARG VLLM_IMAGE=vllm/vllm-openai:v0.35.0
# Its glibc must be no newer than vLLM's image's, and its CUDA no newer than the host's driver.
ARG CUDA_IMAGE=nvidia/cuda:13.0.1-devel-ubuntu22.04

FROM ${CUDA_IMAGE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ python3-venv
RUN python3 -m venv /venv
COPY CMakeLists.txt LICENSE README.md pyproject.toml /source/
COPY cmake /source/cmake
COPY include /source/include
COPY python /source/python
COPY src /source/src
# A build cannot see the GPU. Orin is 87, Thor 110 and Spark 121.
ARG CUDA_ARCHS
RUN THRUD_CUDA_ARCHS="${CUDA_ARCHS:?give --build-arg CUDA_ARCHS, such as 110}" \
    /venv/bin/pip wheel --no-deps --wheel-dir /wheels /source

FROM ${VLLM_IMAGE}
COPY --from=build /wheels /tmp/wheels
RUN python3 -m pip install --no-cache-dir /tmp/wheels/*.whl && thrud platform
ENTRYPOINT ["thrud"]
CMD ["--help"]
