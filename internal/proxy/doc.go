package proxy

// These rules of the front door span several files, or rest on what engines do.
//
// The generate routes go by the cache, with text or token ids, and a batch by its first prompt. They go by
// load alone if they have media or session_params, as does a batch of chats. vLLM's pairs split none of
// these. A salt does not apply to a form.
//
// A reply that is aborted while it returns token ids passes as it is, since trainers continue those
// themselves. A request that cannot go on elsewhere, because it is pinned, is out of retries or is a stream
// that cannot be continued, is left on a hung engine until StreamIdleTimeout.
//
// On vLLM, neither half of a split request is blamed in these cases:
//
//   - The prefiller answers 400, 413 or 422, or names no blocks.
//   - Before its first token, the decoder gives one of those or a 5xx, or breaks off a stream that it has
//     begun.
//   - The transfer is late, or nothing shows that the decoder has the request as the lease runs out.
//
// The decoder is asked once, and never after half of vLLM's default lease. A split response is stored on its
// decoder alone, and a prefiller's drain waits until its blocks have been read.
//
// An order to free blocks may find them freed already, as after the decoder's 400 or an unstreamed request's
// hang-up. The prefiller then counts a notification after expiry, though nothing was read. Blocks stay until
// their lease ends if a decoder that pulls is frozen or none is left, if one that is pushed to went away
// before it asked for them, or if the prefiller finishes just as it is hung up on.
