package rules

// The first of these rules that applies chooses the model of a weighted alias, which is always one that it
// lists:
//
//   - A request with a previous_response_id goes to the model of the stored response.
//   - A pinned request goes to a model that its worker serves.
//   - A conversation that has had a reply, and that a change within the last hour would move, stays with the
//     earlier model if that has more of its prompt cached. A change is a reload with other weights, or the
//     return of a model whose share others had taken. One with less than a block of its own in a cache moves.
//   - A completion with no session header goes to the model that has the most of its prompt cached, unless
//     other prompts have gone on from the same prefix.
//   - Any other goes to the first model for its conversation that has a weight, and has a worker or can be
//     woken.
//
// White space, cache_control and the division into parts do not change a conversation's name. A request with
// no user's message, such as one for embeddings, is named by its prompt or its whole body.
