# vLLM with the connector: docker build --file deploy/kubernetes/store/Dockerfile --tag vllm-stoker .
FROM vllm/vllm-openai:v0.32.0
COPY python /tmp/stoker
RUN python3 -m pip install --no-cache-dir /tmp/stoker && rm -r /tmp/stoker
