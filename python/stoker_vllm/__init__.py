"""Keeps vLLM's KV blocks in Stoker's store.

vLLM loads `stoker_vllm.connector`. Only that module, `layout`, `traits` and `cuda` import vLLM or torch.
docs/internals/connector.md gives the outline. These rules span several modules:

The ranks describe their parts in the engine's first step. On a GPU each pins the host tier when the engine
starts, and at the first step after the store restarts. Requests wait up to a second for that, and are then
computed without the store until it has ended.

A request that awaits blocks from elsewhere stays in vLLM's queue, where it blocks no step. Just before the
time that its prefill would take, the connector gives up the Await and looks up what has arrived.

If hashing the weights outlasts the start's wait, the engine runs under the namespace of version 0.2. It
opens a new session when the digest is ready, as if the store had restarted, and requests under way stop
saving. If a file, or a link or folder that leads to it, has changed since the engine started, it keeps that
namespace, which is random if the top folder changed before the connector was made. Cached digests are found
by a file's real path, inode, size, and modification and change times.

A load writes windowed layers only for the blocks that the window still reaches. If the device runs out of
blocks while saves hold some, the engine waits for those saves and preempts nobody. With the store away, the
blocks are let go. Ranks that share a part all read it, and take turns to write it.
"""
