# The base, with a store in each engine's pod. It needs the image of the Dockerfile beside this file.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - path: engine.yaml
  # A merge would replace these lists, and not add to them.
  - target: {kind: StatefulSet, name: engine}
    patch: |
      - {op: test, path: /spec/template/spec/initContainers/1/name, value: vllm}
      - op: add
        path: /spec/template/spec/initContainers/1/args/-
        value: >-
          --kv-transfer-config={"kv_connector":"StokerConnector","kv_connector_module_path":"stoker_vllm.connector",
          "kv_role":"kv_both","kv_load_failure_policy":"recompute",
          "kv_connector_extra_config":{"socket":"/run/stoker/store.sock","url":"http://127.0.0.1:8000"}}
      - op: add
        path: /spec/volumeClaimTemplates/-
        value:
          metadata: {name: blocks}
          spec:
            accessModes: [ReadWriteOnce]
            resources:
              requests: {storage: 220Gi}
