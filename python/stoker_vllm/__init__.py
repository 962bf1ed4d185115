"""Keeps vLLM's KV blocks in Stoker's store.

vLLM loads `stoker_vllm.connector`. Only that module, `layout`, `traits` and `cuda` import vLLM or torch.
"""
