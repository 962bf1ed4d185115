package migrate

// A stream that has moved differs from an undisturbed one in these ways:
//
//   - The part before the move is counted by tokenizing its text, and the cached tokens are the last
//     engine's.
//   - Special tokens that an engine left out of a completion's text are lost.
//   - The start of a stop string that was already sent stays sent.
//   - Messages and Responses streams go on through the chat route. A request that sets no temperature then
//     gets that route's default, which on SGLang may be 1 where that of Responses is 0.7.
//   - In a fleet of several kinds of engine, it may go on from another kind's form of its prompt.
