// Package wire defines the messages between agents and routers, as
// docs/internals/bus-format.md lays them out. The bus adds the version.
//
// # Reports
//
// An agent also sends leaves while its engine has yet to answer. A health report
// is sent once after any change of health too. From the second in a row, each goes
// with a report for older routers: a leave if the engine has a fault, or else a beat.
//
// A store report with no id and no speeds says that the store has gone. A router
// sends hints only for a store whose report has an id. A hint is sent once. The
// router and the agent each take the time that it spent in their queue off its
// wait, and then off its worth, and drop a hint that has no worth left. The agent's
// receipt is an empty reply, sent when it has written the hint to the store.
//
// A rank's digest is the sum, modulo 2^64, of digest.Block for every block on
// every tier, with the agent's number for the block as its id.
//
// # Queries
//
// The first of these cases that fits gives the answer:
//
//   - Refused, if the worker is not serving or has no such rank, or if its
//     registration is asked for and is over the limit.
//   - WorkerAnswer, to AboutWorker. Its parts' bodies join to make the length
//     of a beat, that beat, and the Registration.
//   - InvalidRange, if Last is given and is before First.
//   - TooNew, if First is after the newest event.
//   - SnapshotAnswer, if First is not given or has left the log. Parents come first.
//   - EventsAnswer, from First to Last, or else to the newest.
//
// A reply's digest is 0 when Last stopped it short of the newest event.
//
// # After an agent's restart
//
// A rank is Partial until the agent has read the engine's batch 0, the cache has
// been cleared, or as many blocks have been stored as the cache holds. With no
// known capacity, the first removal of an unknown block ends it.
//
// If the engine is the same process, a router adds a partial rank's first snapshot
// to the blocks that it has, unless those are over twice the engine's capacity. It
// compares no digests meanwhile, and only a clear removes the inherited blocks.
// When the rank is no longer partial, a new snapshot replaces everything.
// While the block size is Guessed, a router keeps the size that it knew.
//
// # Tokenizer files
//
// A FilesQuery is the digest's 32 bytes and the offset. A FilesAnswer is the digest,
// the size, the problem as a text, and the piece. The archive is a JSON object with
// each file in base64 under its name. Older agents do not answer.
package wire
