package mock

// The mock serves chat, completions, responses, messages, embeddings and the token routes. Unlike vLLM, it
// keeps only one copy of a block, and by default announces a reset at once. The engines of one command are
// peers.
//
// Engines with a role have the real ones' hazards. Blocks of another prompt, or blocks read after their
// lease, give other text and poison the cache, and incomplete kv_transfer_params kill the engine. GET
// /mock/handovers counts an engine's leases, transfers and open rooms.
//
// With the built-in tokenizer the mock can act as an agent's model. It reasons first if the request has a
// reasoning effort, or enable_thinking in its chat_template_kwargs. It ends by calling the tools whose
// description starts with "Always call this", and "Always call this with 200 words" sets the length of the
// argument. Such a reply depends on every token of the prompt.
