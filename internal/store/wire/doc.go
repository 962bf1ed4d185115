// Package wire holds the frames of the store's socket, which
// docs/internals/store-protocol.md describes.
//
// # Hello
//
// Two sessions may share a worker and a rank while an engine restarts, and the newer
// one counts. The URL is where the controller reaches the engine for the device tier,
// and is empty if that is unknown. The namespace is 32 hexadecimal digits. The store
// fetches nothing from peers for an engine that does not set Awaits. An earlier kind
// that is false in the Welcome stays so for the session.
//
// # Lookup and Await
//
// A Lookup does no I/O, and counts as a use of its blocks for eviction and for
// admission to disk. Its speeds are 0 unless they were measured in the last minute.
// The host's is from host to device, as Release reports it. The disk's is from disk
// to host as a Load sees it, with queueing and checksums.
//
// An Await takes effect when it is answered. It waits only for a fetch that is under
// way, and never for longer than the engine would take to compute the blocks that
// neither the store nor the device holds.
//
// # Load
//
// A lease takes at most one Load, whose range is among the blocks that the Lookup
// found. The reply comes when those on disk are in host memory and verified, and its
// offsets are good until Release. A Release that overtakes a Load cancels it. The
// Load is still answered, with no offsets or with some that must not be used.
//
// # Reserve and Commit
//
// Reserve evicts inactive blocks if it must, and does not wait for I/O. The parent of
// each block after the first is the one before it. Blocks with different keys may have
// equal hashes. The lease is 0 if no block got an offset. The scheduler commits only
// when every rank has written its part, and touches the memory no more. A block whose
// parent has gone meanwhile is discarded.
//
// A session that has too many leases gets no error: its lookups find nothing, and its
// reservations find the tier full. A client that leaves a reply unread in a full socket
// for a minute gets no more answers, and keeps its leases until it closes.
//
// # Watch
//
// The store's frames carry the id of the Watch request. A watcher counts changes with
// equal hashes, and ignores the removal of a block that it does not know. A report follows
// each View. Hints may be lost or repeated, and a malformed one is logged and dropped.
package wire
