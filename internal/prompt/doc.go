// Package prompt predicts the tokens and block hashes that an engine will make
// of a request.
//
// Parse indexes the body. The readers (read_*.go) turn each API's request into
// one form, a chat, as vLLM's adapters do. A Codec renders and tokenizes that
// (template.go, codec.go), skipping what a Cache has seen (blocks.go). A Hasher
// chooses between a Codec, the engine's own answer (remote.go) and the
// request's bytes.
//
// A template runs over the whole conversation at every turn, because some rewrite
// earlier turns. It is the first of chat_template.json, chat_template.jinja and the
// one in tokenizer_config.json, and requests with tools prefer one named tool_use.
//
// # Encoders
//
// Every encoder declines a completion with a suffix.
//
// For gpt-oss, vLLM and its Rust front end write all three APIs in the Harmony format.
// vLLM's /tokenize uses the template, so such a chat is never compared with it.
// The encoder declines hosted tools such as code_interpreter, truncate_prompt_tokens,
// previous_input_messages, additional_tools before vLLM 0.36, and a Rust front end
// older than 0.36.
//
// DeepSeek's declines a message with its own tools or response_format, and a Rust
// front end older than 0.36. On that front end, and for V4 and V4.1 on SGLang, it
// declines call arguments that are not a JSON object. On that front end, and for
// V4.1 on SGLang, it also declines tool searches.
//
// Kimi's declines a schema that refers to its own root, or has $defs below the top.
//
// For Mistral, SGLang is expected to use tekken.json whenever it is there, and vLLM
// when the folder also has params.json or has no tokenizer.json. If the engine agrees
// with the folder's template instead, that is used. The encoder declines call arguments
// that are not a JSON object, tool searches, truncate_prompt_tokens, and a response
// format that version 15 would state in the prompt.
//
// # Testing an encoder
//
// The tests with Engine in their names compare our tokens with those of each engine's
// own serving code, on generated conversations. No request may come out wrong, and each
// test limits how many may be declined. testdata/records holds digests of the engines'
// answers, so CI needs no engine.
//
//	scripts/e2e-deps.sh vllm-new sglang models
//	go test -tags e2e ./internal/prompt -run Engine -record        # After a change to the samples or an engine
//	go test -tags e2e ./internal/prompt -run Engine -further 400   # More conversations than the records hold
//
// DeepSeek V4.1's two new tokens stand in place of reserved ones, and SGLang runs with
// DeepSeek's deepseek-recipe 0.2.0 in place of its own build of that library. Kimi's
// tests use a copy of Moonshot's module for TypeScript. Mistral's tokenizer, unlike its
// chats, is tested on Mistral's own version 3 file.
//
// In package tokenizer, -tags purego tests the portable code in place of the assembly.
// After an upgrade of Python's tokenizers, go generate rebuilds its Unicode tables.
package prompt
