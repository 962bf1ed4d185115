package misses

// A hit is the engine's own count when the reply has one. If it has none, a fetch is taken to have delivered.
// Fetched tokens are a part of the hits, and unfetched ones a part of elsewhere. For a worker with no events,
// mispredicted tokens are those that it was sent before and did not reuse. The estimates for larger caches
// assume LRU eviction and equally good routing.
