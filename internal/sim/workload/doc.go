package workload

// A trace's format is known by these fields or columns:
//
//   - A recording has "recording", a name that changes with the key of the ids. It is Mooncake's format with
//     the base model as "model", the fleet's "block_size", "ranks" and mean "cache_tokens", and as
//     "cached_tokens" the longest prefix that any worker held. Older routers wrote none of those.
//   - Bailian has "chat_id", with "parent_chat_id" or "turn". Its prompts are whole, with "timestamp" in
//     seconds and an id for each 16 tokens.
//   - aiperf has "session_id". A session's first line needs a "timestamp". A later one with none is sent
//     "delay" milliseconds after the reply before it, which makes the loop closed.
//   - Azure has TIMESTAMP, ContextTokens and GeneratedTokens. Its NumImages is not used.
//   - BurstGPT has Timestamp in seconds, Request tokens and Response tokens. Rows with no prompt are left out
//     and counted.
//   - Vidur has arrived_at in seconds, num_prefill_tokens and num_decode_tokens.
//
// CSV may have commas, semicolons or tabs. Files of texts, such as ShareGPT's, are refused.
